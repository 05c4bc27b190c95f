package ampparity.training;

import java.util.Map;
import java.util.function.BiConsumer;
import java.util.function.UnaryOperator;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.ScalarType;

/**
 * This is one of Adam's betas, and the arithmetic that it takes part in. Python does that in
 * doubles for a number, and with libtorch's operators for a tensor. What a method makes joins the
 * current scope.
 *
 * @param value the number, or the tensor's one element
 * @param dtype the tensor's, or null for a number
 */
record Beta(double value, ScalarType dtype) {
  /** These are the dtypes that a beta may have, by Python's names. */
  static final Map<String, ScalarType> DTYPES =
      Map.of(
          "float64", ScalarType.Double,
          "float32", ScalarType.Float,
          "float16", ScalarType.Half,
          "bfloat16", ScalarType.BFloat16);

  static Beta of(Tensor tensor) {
    if (tensor.numel() != 1) {
      throw new IllegalArgumentException("A beta must have one element, not " + tensor.numel());
    }
    return new Beta(tensor.item_double(), tensor.scalar_type());
  }

  /** Gives the enum's own constant, which one that comes from libtorch is not. */
  static ScalarType checked(ScalarType dtype) {
    if (dtype != null && !DTYPES.containsValue(dtype.intern())) {
      throw new IllegalArgumentException("A beta must have a floating-point dtype, not " + dtype);
    }
    return dtype == null ? null : dtype.intern();
  }

  /** Moves a mean towards a gradient. */
  BiConsumer<Tensor, Tensor> movingTheMean() {
    if (dtype == null) {
      Scalar weight = new Scalar(1 - value);
      return (mean, gradient) -> mean.lerp_(gradient, weight);
    }
    Tensor beta = tensor();
    return (mean, gradient) ->
        mean.lerp_(gradient, oneMinus(beta.to(mean.device(), mean.scalar_type())));
  }

  /** Moves a mean square towards the square of a gradient. */
  BiConsumer<Tensor, Tensor> movingTheSquare() {
    if (dtype == null) {
      Operand decay = new Operand(value);
      Scalar weight = new Scalar(1 - value);
      return (square, gradient) ->
          square.mul_(decay.beside(square)).addcmul_(gradient, gradient, weight);
    }
    Tensor decay = tensor();
    Scalar weight = oneMinus(decay).item();
    return (square, gradient) -> square.mul_(decay).addcmul_(gradient, gradient, weight);
  }

  /** Gives the rate, corrected for the bias of the mean. */
  double stepSize(double learningRate, double step) {
    if (dtype == null) {
      return learningRate / (1 - Arithmetic.powerOfC(value, step));
    }
    Tensor reciprocal = correction(step).reciprocal();
    return reciprocal.mul(new Operand(learningRate).beside(reciprocal)).item().toDouble();
  }

  /** Corrects the root of a mean square for its bias. It may do so in place. */
  UnaryOperator<Tensor> correctingTheRoot(double step) {
    if (dtype == null) {
      Operand divisor = new Operand(Arithmetic.powerOfC(1 - Arithmetic.powerOfC(value, step), 0.5));
      return root -> root.div_(divisor.beside(root));
    }
    Tensor divisor = correction(step).pow(new Scalar(0.5));
    return root -> root.div(divisor);
  }

  private Tensor correction(double step) {
    return oneMinus(tensor().pow(new Scalar(step)));
  }

  private Tensor tensor() {
    return Operand.scalar(value, dtype);
  }

  private static Tensor oneMinus(Tensor tensor) {
    return torch.rsub(tensor, new Scalar(1));
  }
}
