"""These are arguments for each operator that has an autocast rule and can run, and some others.

An operator has libtorch's name, with its overload. Later arguments are left at their defaults.
"""

from parity_tests.protocol.operands import Argument, Operand


def _t(*shape: int) -> Operand:
    return Operand(shape)


def _index(*shape: int) -> Operand:
    return Operand(shape, "int64", "zeros")


def _each(names: str, *arguments: Argument) -> dict[str, tuple[Argument, ...]]:
    return dict.fromkeys(names.split(), arguments)


# A vector, a matrix, an invertible one, a batch of matrices; and a signal, an image and a volume.
_V, _M, _I, _B = _t(2), _t(2, 2), Operand((2, 2), fill="identity"), _t(1, 2, 2)
_X1, _X2, _X3 = _t(1, 1, 2), _t(1, 1, 2, 2), _t(1, 1, 2, 2, 2)
_NAMED, _ONE = Operand((2,), named=True), Operand((1,), "int64")
_ONES, _ZEROS = (1, 1), (0, 0)
_CONVOLUTION = (_X2, _X2, None, _ONES, _ZEROS, _ONES, False, _ZEROS, 1)

# fmt: off
SAMPLES: dict[str, tuple[Argument, ...]] = {
    # Products
    **_each("mm linear linalg_vecdot", _M, _M),
    **_each("addmm _addmm_activation", _M, _M, _M),
    **_each("dot vdot matmul", _V, _V),
    **_each("chain_matmul linalg_multi_dot cat stack", (_M, _M)),
    "bmm": (_B, _B), "baddbmm": (_B, _B, _B), "addbmm": (_M, _B, _B),
    "mv": (_M, _V), "addmv": (_V, _M, _V), "addr": (_M, _V, _V), "cross": (_t(3), _t(3), 0),
    "bilinear": (_M, _M, _B), "einsum": ("ij,jk", (_M, _M)), "tensordot": (_M, _M, (1,), (0,)),
    "prelu": (_M, _V),
    # Convolutions
    **_each("conv1d conv_transpose1d", _X1, _X1),
    **_each("conv2d conv_transpose2d.input", _X2, _X2),
    **_each("conv3d conv_transpose3d.input", _X3, _X3),
    "conv1d.padding": (_X1, _X1, None, (1,), "valid"),
    "conv2d.padding": (_X2, _X2, None, _ONES, "valid"),
    "conv3d.padding": (_X3, _X3, None, (1, 1, 1), "valid"),
    "conv_tbc": (_B, _B, _V),
    "convolution": _CONVOLUTION,
    "_convolution.deprecated": (*_CONVOLUTION, False, False, False),
    "_convolution": (*_CONVOLUTION, False, False, False, False),
    # Attention and recurrent layers
    "scaled_dot_product_attention": (_X2, _X2, _X2),
    "_native_multi_head_attention": (_B, _B, _B, 2, 1, _t(6, 2), _t(6), _M, _V),
    **_each("rnn_relu_cell rnn_tanh_cell", _M, _M, _M, _M),
    "gru_cell": (_M, _M, _t(6, 2), _t(6, 2)), "lstm_cell": (_M, (_M, _M), _t(8, 2), _t(8, 2)),
    "mkldnn_rnn_layer": (
        _B, _t(8, 2), _t(8, 2), _t(8), _t(8), _M, _M, False, (), 2, 2, 1, True, *[False] * 3,
    ),
    # Losses
    **_each(
        "binary_cross_entropy binary_cross_entropy_with_logits hinge_embedding_loss huber_loss "
        "cross_entropy_loss kl_div l1_loss mse_loss smooth_l1_loss soft_margin_loss", _M, _M,
    ),
    **_each("multi_margin_loss nll_loss", _M, _index(2)),
    "ctc_loss.IntList": (_t(2, 1, 2), Operand((1, 1), "int64"), (2,), (1,)),
    "ctc_loss.Tensor": (_t(2, 1, 2), Operand((1, 1), "int64"), _ONE, _ONE),
    "cosine_embedding_loss": (_M, _M, _V), "margin_ranking_loss": (_V, _V, _V),
    "multilabel_margin_loss": (_M, _index(2, 2)),
    "multilabel_margin_loss_forward": (_M, _index(2, 2), 1),
    "nll_loss2d": (_X2, _index(1, 2, 2)), "poisson_nll_loss": (_M, _M, True, False, 1e-8, 1),
    "triplet_margin_loss": (_M, _M, _M),
    # Linear algebra
    **_each(
        "_lu_with_info cholesky cholesky_inverse geqrf inverse linalg_cholesky linalg_cholesky_ex "
        "linalg_cond linalg_eig linalg_eigh linalg_eigvals linalg_eigvalsh linalg_inv "
        "linalg_inv_ex linalg_matrix_norm.str_ord linalg_matrix_rank.atol_rtol_float linalg_qr "
        "linalg_matrix_rank.atol_rtol_tensor linalg_svd linalg_svdvals linalg_vector_norm "
        "nuclear_norm pinverse qr svd trace", _I,
    ),
    **_each("cholesky_solve linalg_lstsq linalg_solve triangular_solve", _I, _I),
    **_each("linalg_householder_product linalg_tensorsolve orgqr", _I, _V),
    **_each("frobenius_norm.dim nuclear_norm.dim", _I, (0, 1)),
    "linalg_cond.p_str": (_I, "fro"), "linalg_matrix_norm": (_I, 1), "linalg_tensorinv": (_I, 1),
    "linalg_matrix_rank": (_I, 0.5), "linalg_matrix_rank.tol_tensor": (_I, _t()),
    "lu_solve": (_I, _I, Operand((2,), "int32")), "ormqr": (_I, _V, _I),
    # Fourier transforms
    **_each(
        "fft_fft fft_fft2 fft_fftn fft_hfft fft_ifft fft_ifft2 fft_ifftn fft_ihfft fft_irfft "
        "fft_irfft2 fft_irfftn fft_rfft fft_rfft2 fft_rfftn view_as_complex", _M,
    ),
    "stft": (_t(4), 4, None, None, None, False, None, True),
    "stft.center": (_t(4), 4, None, None, None, False, "reflect", False, None, True),
    # Pooling, padding and resampling
    **_each("adaptive_avg_pool3d adaptive_max_pool3d avg_pool3d max_pool3d", _X3, (2, 2, 2)),
    "fractional_max_pool2d": (_X2, _ONES, _ONES, Operand((1, 1, 2), fill="zeros")),
    "fractional_max_pool3d": (_X3, (1, 1, 1), (1, 1, 1), Operand((1, 1, 3), fill="zeros")),
    "max_unpool2d": (_X2, _index(1, 1, 2, 2), (2, 2)),
    "max_unpool3d": (_X3, _index(1, 1, 2, 2, 2), (2, 2, 2), (1, 1, 1), (0, 0, 0)),
    **_each("reflection_pad1d replication_pad1d", _X1, _ONES),
    **_each("reflection_pad2d replication_pad2d", _X2, _ONES * 2),
    "replication_pad3d": (_X3, _ONES * 3),
    **_each("grid_sampler grid_sampler_2d _grid_sampler_2d_cpu_fallback", _X2, _X2, 0, 0, False),
    "grid_sampler_3d": (_X3, _t(1, 1, 1, 1, 3), 0, 0, False),
    **_each("upsample_nearest1d _upsample_nearest_exact1d", _X1, (4,)),
    **_each("upsample_nearest2d _upsample_nearest_exact2d", _X2, (4, 4)),
    **_each("upsample_nearest3d _upsample_nearest_exact3d", _X3, (4, 4, 4)),
    **_each(
        "upsample_bicubic2d upsample_bilinear2d _upsample_bicubic2d_aa _upsample_bilinear2d_aa",
        _X2, (4, 4), False,
    ),
    "upsample_linear1d": (_X1, (4,), False), "upsample_trilinear3d": (_X3, (4, 4, 4), False),
    # Reductions and normalisations
    **_each("prod sum norm.Scalar pdist", _M),
    **_each("cumprod cumsum log_softmax.int prod.dim_int softmax.int", _M, 0),
    **_each("logsumexp sum.dim_IntList", _M, (0,)),
    **_each("cdist cosine_similarity dist", _M, _M),
    **_each("quantile nanquantile", _M, _t()),
    **_each("quantile.scalar nanquantile.scalar", _M, 0.5),
    "norm.ScalarOpt_dim": (_M, 2, (0,)), "renorm": (_M, 2, 0, 1), "group_norm": (_M, 1),
    "rms_norm": (_M, (2,)), "linalg_matrix_sqrth": (_I,),
    "layer_norm": (_M, (2,)), "native_layer_norm": (_M, (2,), None, None, 1e-5),
    # Element by element, and indexing
    **_each(
        "acos asin cosh erfinv exp expm1 log log10 log1p log2 reciprocal rsqrt sinh softplus tan",
        _V,
    ),
    **_each("atan2 polar pow.Tensor_Tensor", _V, _V),
    **_each("addcdiv addcmul", _V, _V, _V),
    "pow.Scalar": (2, _V), "pow.Tensor_Scalar": (_V, 2),
    "fake_quantize_per_tensor_affine": (_V, 0.5, 0, 0, 255),
    **_each("index_copy scatter_add", _V, 0, _index(2), _V),
    "index_put": (_V, (_index(2),), _V),
    # With a named dimension
    **_each(
        "cumprod.dimname cumsum.dimname log_softmax.Dimname prod.dim_Dimname softmax.Dimname",
        _NAMED, "N",
    ),
    "sum.dim_DimnameList": (_NAMED, ("N",)),
    # With a rule on no device
    **_each("relu gelu sigmoid tanh silu sqrt mean", _V),
    **_each("add.Tensor mul.Tensor div.Tensor", _V, _V),
    "embedding": (_M, _index(2)), "max_pool2d": (_X2, (2, 2)), "dropout": (_V, 0.5, False),
}
# fmt: on
