package ampparity.training;

import java.util.Arrays;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch.ScalarType;

/** These are the dtypes of a safetensors file, by its names for them. */
enum StoredType {
  F64(ScalarType.Double, 8),
  F32(ScalarType.Float, 4),
  F16(ScalarType.Half, 2),
  BF16(ScalarType.BFloat16, 2),
  I64(ScalarType.Long, 8),
  I32(ScalarType.Int, 4),
  I16(ScalarType.Short, 2),
  I8(ScalarType.Char, 1),
  U8(ScalarType.Byte, 1),
  BOOL(ScalarType.Bool, 1),
  U16(ScalarType.UInt16, 2),
  U32(ScalarType.UInt32, 4),
  U64(ScalarType.UInt64, 8),
  C64(ScalarType.ComplexFloat, 8),
  F8_E4M3(ScalarType.Float8_e4m3fn, 1),
  F8_E5M2(ScalarType.Float8_e5m2, 1),
  F8_E4M3FNUZ(ScalarType.Float8_e4m3fnuz, 1),
  F8_E5M2FNUZ(ScalarType.Float8_e5m2fnuz, 1),
  F8_E8M0(ScalarType.Float8_e8m0fnu, 1),
  /** torch counts pairs of these along the last dimension, and a file counts each. */
  F4(ScalarType.Float4_e2m1fn_x2, 1);

  @SuppressWarnings("ImmutableEnumChecker") // nobody assigns to its value
  final ScalarType dtype;

  final int bytes;

  StoredType(ScalarType dtype, int bytes) {
    this.dtype = dtype;
    this.bytes = bytes;
  }

  long[] shapeInFile(long[] inTorch) {
    long[] shape = inTorch.clone();
    if (this == F4) {
      if (shape.length == 0) {
        throw new IllegalArgumentException("A float4 tensor needs a dimension to be stored.");
      }
      shape[shape.length - 1] *= 2;
    }
    return shape;
  }

  static StoredType of(Tensor tensor) {
    ScalarType dtype = tensor.scalar_type();
    return Arrays.stream(values())
        .filter(type -> type.dtype.value == dtype.value)
        .findFirst()
        .orElseThrow(() -> new IllegalArgumentException(dtype + " tensors cannot be stored."));
  }
}
