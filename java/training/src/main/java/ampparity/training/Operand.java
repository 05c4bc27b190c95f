package ampparity.training;

import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorOptions;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.ScalarType;

/**
 * This is a Python number as one side of {@code mul_}, {@code div_} or {@code add_}. It joins the
 * scope.
 */
final class Operand {
  private final Tensor asInPython;
  private final Tensor asFloat32;

  Operand(double value) {
    // Not a Scalar, which bfloat16 would round before it multiplies.
    asInPython = scalar(value, ScalarType.Double);
    asFloat32 = asInPython.to(ScalarType.Float);
    asInPython.unsafeGetTensorImpl().set_wrapped_number(true);
  }

  /** Returns a 0-dim tensor on the CPU. */
  static Tensor scalar(double value, ScalarType dtype) {
    return torch.scalar_tensor(new Scalar(value), new TensorOptions(dtype));
  }

  /**
   * For float32 on the CPU, libtorch would make the same conversion in every call, and that costs
   * as much as a small parameter's arithmetic.
   */
  Tensor beside(Tensor other) {
    return other.is_cpu() && other.scalar_type().value == ScalarType.Float.value
        ? asFloat32
        : asInPython;
  }
}
