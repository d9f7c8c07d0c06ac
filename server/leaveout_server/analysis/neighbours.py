def held_out_votes(*a):
    return []
