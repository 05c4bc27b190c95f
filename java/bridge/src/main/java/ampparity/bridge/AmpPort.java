package ampparity.bridge;

import ampparity.amp.GradScaler;
import ampparity.amp.JavaOptimizer;
import java.util.Set;
import org.bytedeco.pytorch.Optimizer;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.bytedeco.pytorch.global.torch.ScalarType;

/**
 * Plugs a JavaCPP port into {@code amp-parity check --java}. Implement this in a public class with
 * a no-argument constructor. Any exception counts as rejecting the call.
 */
public interface AmpPort {
  /**
   * Enters a region.
   *
   * @param device CPU or CUDA
   * @param dtype the low precision, or null to inherit it
   * @param enabled whether operators are cast
   * @param cacheEnabled the weight cache's flag, or null to inherit it
   * @return what leaves the region, or null if autocast is not offered on this device
   */
  AutoCloseable autocast(
      DeviceType device, ScalarType dtype, boolean enabled, Boolean cacheEnabled);

  /**
   * Returns a new scaler, or null if none is offered. A port that has no disabled scalers returns
   * null for those alone.
   */
  Scaler newScaler(Settings settings);

  /** Returns a new scaler with the port's own defaults, or null if those are not to be checked. */
  default Scaler newScaler() {
    return null;
  }

  /** Returns the rule that moves the scale, for a port with no scaler, or null if it has none. */
  default ScaleSchedule newSchedule(Settings settings) {
    return null;
  }

  /**
   * Returns what the port does not have: features of the protocol such as {@code sparse} or {@code
   * bfloat16}, {@code factors} if those are fixed at 2 and 0.5, and {@code update} if its step does
   * that too.
   */
  default Set<String> lacks() {
    return Set.of();
  }

  /** This is the rule that moves a scale. */
  interface ScaleSchedule {
    /** Ends an iteration, in which a gradient overflowed or none did. */
    void update(boolean foundInf);

    /** Returns the current scale. */
    double getScale();
  }

  /**
   * These are the arguments of torch's constructor.
   *
   * @param initScale the first scale
   * @param growthFactor what the scale is multiplied by when it grows
   * @param backoffFactor what the scale is multiplied by after an overflow
   * @param growthInterval how many clean updates in a row bring growth
   * @param enabled false if every call is to pass through
   */
  record Settings(
      double initScale,
      double growthFactor,
      double backoffFactor,
      int growthInterval,
      boolean enabled) {}

  /**
   * This stands for torch's scaler. A method that is left at its default is not offered, and is
   * never called.
   */
  interface Scaler {
    /** Returns the loss times the scale. */
    Tensor scale(Tensor loss);

    /** Unscales, and steps unless a gradient overflowed. */
    void step(Optimizer optimizer);

    /** Ends the iteration. */
    void update();

    /** Returns the current scale. */
    double getScale();

    /** Unscales ahead of the step. */
    default void unscale(Optimizer optimizer) {
      throw new UnsupportedOperationException();
    }

    /**
     * Does what {@link #step} does, for a fused optimizer. It is to be handed the scale and the
     * overflow.
     */
    default void stepFused(JavaOptimizer optimizer) {
      throw new UnsupportedOperationException();
    }

    /**
     * Unscales for a fused optimizer. It is needed if both {@link #unscale} and {@link #stepFused}
     * are there.
     */
    default void unscaleFused(JavaOptimizer optimizer) {
      throw new UnsupportedOperationException();
    }

    /** Ends the iteration with this scale. */
    default void update(double newScale) {
      throw new UnsupportedOperationException();
    }

    /**
     * Returns what the scaler would save, which may be null if it is disabled. It is offered
     * together with {@link #load}, in which an enabled scaler must refuse what a disabled one gave
     * here.
     */
    default GradScaler.State state() {
      throw new UnsupportedOperationException();
    }

    /** Takes over a saved state. */
    default void load(GradScaler.State state) {
      throw new UnsupportedOperationException();
    }

    /** The six getters and setters are offered together. */
    default double getGrowthFactor() {
      throw new UnsupportedOperationException();
    }

    /** See {@link #getGrowthFactor}. */
    default void setGrowthFactor(double growthFactor) {
      throw new UnsupportedOperationException();
    }

    /** See {@link #getGrowthFactor}. */
    default double getBackoffFactor() {
      throw new UnsupportedOperationException();
    }

    /** See {@link #getGrowthFactor}. */
    default void setBackoffFactor(double backoffFactor) {
      throw new UnsupportedOperationException();
    }

    /** See {@link #getGrowthFactor}. */
    default int getGrowthInterval() {
      throw new UnsupportedOperationException();
    }

    /** See {@link #getGrowthFactor}. */
    default void setGrowthInterval(int growthInterval) {
      throw new UnsupportedOperationException();
    }
  }
}
