package ampparity.training;

import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.util.Arrays;
import java.util.HexFormat;
import java.util.List;
import java.util.Locale;
import java.util.function.Consumer;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.ScalarType;

/** This is what stands for a tensor in a trace, as in python_ref/_digest.py. */
record Summary(String dtype, List<Long> shape, String digest, Object sum, Object norm) {
  static Summary of(Tensor tensor) {
    try (PointerScope scope = new PointerScope()) {
      Tensor values = TensorBytes.plain(tensor);
      values = values.is_complex() ? torch.view_as_real(values) : values;
      Tensor wide = values.to(ScalarType.Double);
      double norm = torch.linalg_vector_norm(wide).item_double();
      if (Double.isNaN(norm)) { // all NaNs are equal
        values =
            torch.where(values.isnan(), torch.full_like(values, new Scalar(Double.NaN)), values);
      }
      return new Summary(
          dtypeOf(tensor),
          Arrays.stream(tensor.shape()).boxed().toList(),
          digest(values),
          number(wide.sum().item_double()),
          number(norm));
    }
  }

  /** The tensor is {@linkplain TensorBytes#isPlain plain}. */
  static String digest(Tensor values) {
    return digest(sha -> TensorBytes.of(values).forEach(sha::update));
  }

  static String digest(Consumer<MessageDigest> content) {
    try {
      MessageDigest sha = MessageDigest.getInstance("SHA-256");
      content.accept(sha);
      return HexFormat.of().formatHex(sha.digest(), 0, 8);
    } catch (NoSuchAlgorithmException everyJdkHasIt) {
      throw new AssertionError(everyJdkHasIt);
    }
  }

  /** JSON has no number for these. */
  static Object number(double value) {
    return Double.isFinite(value)
        ? value
        : Double.isNaN(value) ? "nan" : value > 0 ? "inf" : "-inf";
  }

  static String dtypeOf(Tensor tensor) {
    return nameOf(tensor.scalar_type().intern());
  }

  static String nameOf(ScalarType dtype) {
    return switch (dtype) {
      case Byte -> "uint8";
      case Char -> "int8";
      case Short -> "int16";
      case Int -> "int32";
      case Long -> "int64";
      case Half -> "float16";
      case Float -> "float32";
      case Double -> "float64";
      case ComplexHalf -> "complex32";
      case ComplexFloat -> "complex64";
      case ComplexDouble -> "complex128";
      default -> dtype.name().toLowerCase(Locale.ROOT);
    };
  }
}
