"""Tables, HTML, plots and progress bars."""
