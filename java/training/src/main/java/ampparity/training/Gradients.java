package ampparity.training;

import java.lang.ref.Reference;
import java.util.List;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Device;
import org.bytedeco.pytorch.NoGradGuard;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch;

/** What is done to the gradients between backward and step. */
public final class Gradients {
  private Gradients() {}

  /**
   * Python's {@code clip_grad_norm_} with the 2-norm. libtorch's C++ one divides where Python
   * multiplies by a reciprocal. Call {@code scaler.unscale} first.
   *
   * @return the norm before clipping
   */
  public static double clipNorm(TensorVector parameters, double maxNorm) {
    try (PointerScope scope = new PointerScope();
        NoGradGuard noGrad = new NoGradGuard()) {
      List<Tensor> gradients = of(parameters);
      if (gradients.isEmpty()) {
        return 0;
      }
      Device first = gradients.get(0).device();
      TensorVector norms = new TensorVector();
      for (Tensor gradient : gradients) {
        norms.push_back(torch.linalg_vector_norm(gradient).to(first, gradient.scalar_type()));
      }
      Tensor total = torch.linalg_vector_norm(torch.stack(norms));
      Tensor factor =
          total
              .add(new Scalar(1e-6))
              .reciprocal()
              .mul(new Scalar(maxNorm))
              .clamp_max(new Scalar(1.0));
      for (Tensor gradient : gradients) {
        gradient.mul_(factor.to(gradient.device(), factor.scalar_type()));
      }
      return total.item_double();
    } finally {
      Reference.reachabilityFence(parameters);
    }
  }

  /** Those that exist, each once. They are borrowed from the parameters. */
  static List<Tensor> of(TensorVector parameters) {
    return NamedTensors.distinct(parameters).stream()
        .map(Tensor::grad)
        .filter(Tensor::defined)
        .toList();
  }
}
