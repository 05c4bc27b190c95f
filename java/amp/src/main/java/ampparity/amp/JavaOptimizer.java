package ampparity.amp;

import org.bytedeco.pytorch.TensorVector;

/**
 * This is an optimizer written in Java, which {@link GradScaler} takes as it takes libtorch's.
 * Theirs cannot be extended from Java.
 */
public interface JavaOptimizer {
  /**
   * Returns the parameters of all groups. The vector stays the optimizer's: callers do not close
   * it.
   *
   * @throws IllegalStateException if the optimizer is closed
   */
  TensorVector parameters();

  /** Updates the parameters that have a gradient. */
  void step();

  /** Tells whether a scaler is to leave the unscaling and the skipping to {@link #stepScaled}. */
  default boolean isFused() {
    return false;
  }

  /**
   * This is the step of a fused optimizer. It is called on an overflow too, and must then change
   * nothing.
   *
   * @param scale what the gradients are to be divided by, or null if they are unscaled already
   * @param overflow whether any gradient is inf or NaN
   */
  default void stepScaled(Float scale, boolean overflow) {
    throw new UnsupportedOperationException("This optimizer is not fused.");
  }
}
