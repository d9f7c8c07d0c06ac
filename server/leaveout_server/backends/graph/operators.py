"""The allow-list: every operator that a graph may call."""

import math
import operator
from collections.abc import Callable
from typing import Any

import torch

from leaveout.wire.errors import InvalidArgument

# Each is pure, deterministic and reads nothing but its arguments. Operators that take positions as
# data, or that the server implements itself, are in indexing.py and composites.py.
_ELEMENTWISE = """
    abs absolute acos acosh add addcdiv addcmul arccos arccosh arcsin arcsinh arctan arctan2 arctanh asin
    asinh atan atan2 atanh ceil clamp clamp_max clamp_min clip copysign cos cosh deg2rad digamma div divide
    erf erfc erfinv exp exp2 expm1 fix float_power floor floor_divide fmax fmin fmod frac heaviside hypot
    ldexp lerp lgamma log log10 log1p log2 logaddexp logaddexp2 logit maximum minimum mul multiply nan_to_num
    neg negative pow rad2deg reciprocal remainder round rsqrt rsub sgn sign signbit sin sinc sinh sqrt square
    sub subtract tan true_divide trunc xlogy special_entr special_erf special_erfc special_erfcx
    special_expit special_expm1 special_gammaln special_log1p special_log_ndtr special_logit special_ndtr
    special_xlog1py special_xlogy
"""
_LOGIC = """
    __and__ __or__ __xor__ all any bitwise_and bitwise_not bitwise_or bitwise_xor bucketize eq ge greater
    greater_equal gt isclose isfinite isin isinf isnan isneginf isposinf le less less_equal logical_and
    logical_not logical_or logical_xor lt masked_fill ne not_equal searchsorted where
"""
_ACTIVATIONS = """
    _log_softmax _safe_softmax _softmax celu elu gelu glu hardshrink hardswish hardtanh
    leaky_relu log_softmax mish prelu relu relu6 selu sigmoid silu softmax softplus softshrink tanh threshold
    log_sigmoid special_log_softmax special_softmax
"""
_REDUCTIONS = """
    amax amin aminmax argmax argmin argsort count_nonzero cummax cummin cumprod cumsum diff dist kthvalue
    linalg_matrix_norm linalg_norm linalg_vector_norm logcumsumexp logsumexp max mean median min nanmean
    nansum norm prod sort special_logsumexp std std_mean sum topk trace var var_mean
"""
_SHAPES = """
    _to_copy alias atleast_1d atleast_2d atleast_3d broadcast_tensors broadcast_to cat channel_shuffle chunk
    clone col2im column_stack concat concatenate constant_pad_nd contiguous detach diag diag_embed
    diagonal diagonal_scatter dstack expand expand_as fill flatten flip fliplr flipud hstack im2col
    lift_fresh_copy mH mT meshgrid moveaxis movedim narrow numpy_T pad permute pixel_shuffle pixel_unshuffle
    ravel reflection_pad1d reflection_pad2d reflection_pad3d repeat repeat_interleave replication_pad1d
    replication_pad2d replication_pad3d reshape reshape_as roll rot90 select slice
    split split_with_sizes squeeze stack swapaxes swapdims t tensor_split tile to transpose tril
    triu type_as unbind unflatten unfold unsafe_chunk unsafe_split unsqueeze vstack zero
"""
_FACTORIES = """
    arange eye full full_like linspace logspace new_full new_ones new_zeros ones ones_like scalar_tensor
    tril_indices triu_indices zeros zeros_like
"""
_PRODUCTS = """
    addbmm addmv addr baddbmm bmm cosine_similarity cross dot einsum inner kron linalg_cholesky
    linalg_cross linalg_det linalg_inv linalg_matmul linalg_matrix_exp linalg_slogdet linalg_solve
    linalg_solve_triangular linalg_vecdot matrix_exp mv outer pairwise_distance tensordot vdot
"""
_LAYERS = """
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
    adaptive_max_pool2d adaptive_max_pool3d affine_grid_generator avg_pool1d avg_pool2d avg_pool3d
    conv_transpose1d conv_transpose2d conv_transpose3d grid_sampler max_pool1d max_pool1d_with_indices
    max_pool2d max_pool2d_with_indices max_pool3d max_pool3d_with_indices upsample_bicubic2d
    upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    upsample_trilinear3d
"""
_LOSSES = """
    binary_cross_entropy_with_logits cosine_embedding_loss hinge_embedding_loss huber_loss kl_div l1_loss
    margin_ranking_loss mse_loss poisson_nll_loss smooth_l1_loss soft_margin_loss triplet_margin_loss
"""
_SPECTRA = "complex conj fft_fft fft_fft2 fft_fftn fft_ifft fft_ifft2 fft_irfft fft_irfft2 fft_rfft fft_rfft2"
_RARER = """
    __lshift__ __rshift__ block_diag det dsplit fft_fftshift fft_ifftn fft_ifftshift fft_irfftn fft_rfftn gradient
    hamming_window hann_window hsplit i0 inverse linalg_eigvalsh linalg_householder_product linalg_matrix_power
    linalg_multi_dot linalg_pinv linalg_qr linalg_svdvals logdet matrix_power mode nanmedian pdist quantile renorm
    special_digamma stft trapezoid vander vsplit
"""
_COMPLEX = "angle imag polar real view_as_complex view_as_real"
# The size of their results depends on the data, so a graph with one runs row by row.
_RAGGED = "masked_select nonzero"
# It makes as many pieces as a tensor's value says, before any limit can be checked.
_REFUSED = "aten.tensor_split.tensor_indices_or_sections"

_COMMON = _ELEMENTWISE, _LOGIC, _ACTIVATIONS, _REDUCTIONS, _SHAPES, _FACTORIES, _PRODUCTS, _LAYERS, _LOSSES
ATEN = frozenset(name for group in (*_COMMON, _SPECTRA, _COMPLEX, _RARER, _RAGGED) for name in group.split())


def _on_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*numbers: float) -> Any:
        # Python's integers have no largest value, so a chain of products could fill memory.
        if not all(isinstance(number, int | float) and abs(number) < 2**63 for number in numbers):
            raise TypeError("arithmetic on sizes takes real numbers below 2**63")
        return function(*numbers)

    return call


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(operator, name)
        for name in "add sub mul truediv floordiv mod neg eq ne lt le gt ge and_ or_".split()  # noqa: SIM905
    },
    "pow": lambda base, exponent: base**exponent if abs(exponent) <= 64 else math.pow(base, exponent),
    "ceil": math.ceil,
    "floor": math.floor,
    "trunc": math.trunc,
    "sym_float": float,
    "sym_int": int,
    "sym_max": max,
    "sym_min": min,
    "sym_not": operator.not_,
    "sym_sqrt": math.sqrt,
}
_SIZES: dict[str, Callable[..., Any]] = {
    "aten.sym_size.int": torch.Tensor.size,
    "aten.sym_numel.default": torch.Tensor.numel,
    "aten.item.default": torch.Tensor.item,
    "python.getitem": operator.getitem,
    **{f"python.{name}": _on_numbers(function) for name, function in _ARITHMETIC.items()},
}


def library_operator(name: str) -> Callable[..., Any]:
    """The function for an operator that PyTorch or Python supplies as it is."""
    if name in _SIZES:
        return _SIZES[name]
    namespace, packet, overload = [*name.split(".", 2), "", ""][:3]
    if namespace == "aten" and packet in ATEN and overload in getattr(torch.ops.aten, packet).overloads():
        function = getattr(getattr(torch.ops.aten, packet), overload)
        schema = function._schema
        gives_tensors = schema.returns and all("Tensor" in str(result.type) for result in schema.returns)
        # Overloads without a kernel are TorchScript's own, which the guard cannot see into.
        has_kernel = torch._C._dispatch_has_kernel(function.name())
        if gives_tensors and has_kernel and not schema.is_mutable and name != _REFUSED:
            return function
    raise InvalidArgument(
        f"the operator {name[:200]!r} is not on the server's allow-list; write that step with ordinary, "
        "deterministic torch operators, or apply it to the rows before registering"
    )
