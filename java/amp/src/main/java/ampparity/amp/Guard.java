package ampparity.amp;

import java.lang.ref.Reference;
import java.util.List;
import java.util.stream.Stream;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;

/** Stops a run that torch's scaler would let be destroyed, as python_ref/state/guard.py says. */
final class Guard {
  private static final double SMALLEST_SCALE = 0x1p-24;
  private static final long PATIENCE = 50;

  enum Alarm {
    UNUSABLE_SCALE("The scale was about to leave the range in which float16 gradients survive"),
    UNSAFE_STEP("Unscaling would have ruined the gradients, so the step was skipped"),
    STUCK("The gradients keep overflowing, and the scale does not fall");

    final String cause;

    Alarm(String cause) {
      this.cause = cause;
    }
  }

  private Guard() {}

  static boolean isUsable(double scale) {
    return SMALLEST_SCALE < Math.abs(scale) && Double.isFinite(scale);
  }

  /** Tells whether any gradient would be inf or NaN if it were multiplied. It is left as it is. */
  static boolean overflowsTimes(Target target, float factor) {
    try (PointerScope scope = new PointerScope()) {
      List<Tensor> parameters =
          target.groups().stream().flatMap(group -> Stream.of(group.get())).toList();
      for (Tensor parameter : parameters) {
        // A scope for each, or a copy of all the gradients would pile up.
        try (PointerScope each = new PointerScope()) {
          Tensor gradient = parameter.grad();
          if (gradient.defined()
              && !Kernels.isFinite(Kernels.storedValues(gradient).mul(new Scalar(factor)))) {
            return true;
          }
        }
      }
      return false;
    } finally {
      Reference.reachabilityFence(target);
    }
  }

  /** A limit that the user has set takes the place of ours. */
  static long patienceOf(Schedule.Limits limits) {
    return limits.maxConsecutiveSkips() < Long.MAX_VALUE
        ? limits.maxConsecutiveSkips()
        : PATIENCE + limits.hysteresis() - 1;
  }
}
