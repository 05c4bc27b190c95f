package ampparity.amp;

import ampparity.amp.Iteration.Progress;
import ampparity.amp.Iteration.Stage;
import java.util.Objects;
import org.bytedeco.pytorch.Optimizer;
import org.bytedeco.pytorch.Tensor;

/**
 * Dynamic loss scaling: {@code torch.amp.GradScaler}, bit for bit.
 *
 * <pre>{@code
 * scaler.scale(loss).backward();
 * scaler.unscale(optimizer); // only needed before clipping
 * scaler.step(optimizer);
 * scaler.update();
 * }</pre>
 *
 * <p>A scaler owns no native memory, so it needs no closing and outlives any {@code PointerScope}.
 * It is for one thread at a time. Calls out of order throw {@link IllegalStateException} and leave
 * it usable.
 */
public final class GradScaler {
  private final boolean enabled;
  private final Iteration iteration = new Iteration();
  private double scale; // a double until the start, a float32 from then on
  private double growthFactor;
  private double backoffFactor;
  private int growthInterval;
  private int growthTracker;
  private boolean started;

  /**
   * What torch's {@code state_dict()} holds.
   *
   * @param scale the current scale
   * @param growthFactor what the scale is multiplied by when it grows
   * @param backoffFactor what the scale is multiplied by after an overflow
   * @param growthInterval how many clean updates in a row bring growth
   * @param growthTracker how many there have been
   */
  public record State(
      double scale,
      double growthFactor,
      double backoffFactor,
      int growthInterval,
      int growthTracker) {}

  private GradScaler(Builder builder) {
    enabled = builder.enabled;
    growthFactor = builder.growthFactor;
    backoffFactor = builder.backoffFactor;
    growthInterval = builder.growthInterval;
    setScale(enabled ? builder.initScale : 1);
  }

  /** A builder that starts from torch's defaults. */
  public static Builder builder() {
    return new Builder();
  }

  /**
   * The loss times the scale. The result is the caller's, and joins the caller's scope. A disabled
   * scaler returns the loss itself.
   */
  public Tensor scale(Tensor loss) {
    Objects.requireNonNull(loss, "loss");
    if (!enabled) {
      return loss;
    }
    Tensor scaled = Kernels.multiply(loss, (float) scale);
    started = true;
    setScale(scale);
    return scaled;
  }

  /**
   * Unscales the optimizer's gradients in place and notes any overflow, ahead of {@link #step}: for
   * clipping. At most once for each optimizer between updates.
   *
   * @throws IllegalArgumentException if a gradient is not float32, float64 or bfloat16
   */
  public void unscale(Optimizer optimizer) {
    if (!enabled) {
      return;
    }
    requireStarted("unscale");
    Progress progress = iteration.progressOf(optimizer);
    if (progress.stage != Stage.READY) {
      throw new IllegalStateException("These gradients are unscaled already. Call update() first.");
    }
    progress.found = Kernels.unscale(optimizer, (float) (1 / scale));
    progress.stage = Stage.UNSCALED;
  }

  /**
   * Unscales the gradients if that is still to do, and steps the optimizer unless one of them
   * overflowed. At most once for each optimizer between updates.
   *
   * @return false if the step was skipped
   */
  public boolean step(Optimizer optimizer) {
    if (!enabled) {
      Kernels.step(Iteration.requireOpen(optimizer));
      return true;
    }
    requireStarted("step");
    Progress progress = iteration.progressOf(optimizer);
    if (progress.stage == Stage.STEPPED) {
      throw new IllegalStateException("This optimizer has had its step. Call update() first.");
    }
    if (progress.stage == Stage.READY) {
      unscale(optimizer);
    }
    if (progress.found == Found.NOTHING) {
      throw new IllegalStateException(
          "This optimizer had no gradients. Call backward() before step().");
    }
    if (progress.found == Found.FINITE) {
      Kernels.step(optimizer);
    }
    progress.stage = Stage.STEPPED;
    return progress.found == Found.FINITE;
  }

  /**
   * Ends the iteration, once all optimizers have had their step: backs off, or counts to growth.
   */
  public void update() {
    if (!enabled) {
      return;
    }
    requireStarted("update");
    Found found = iteration.worstFound();
    if (found == Found.NOTHING) {
      throw new IllegalStateException("No gradients were checked. Call step() before update().");
    }
    if (found == Found.OVERFLOW) {
      scale = (float) (scale * backoffFactor);
      growthTracker = 0;
    } else if (++growthTracker == growthInterval) {
      float grown = (float) (scale * growthFactor);
      scale = Float.isFinite(grown) ? grown : scale;
      growthTracker = 0;
    }
    iteration.clear();
  }

  /** Ends the iteration with this scale. A pending overflow is forgotten; the tracker stays. */
  public void update(double newScale) {
    if (!enabled) {
      return;
    }
    requireStarted("update");
    setScale(newScale);
    iteration.clear();
  }

  /** The current scale, or 1 if the scaler is disabled. */
  public double getScale() {
    return scale;
  }

  /** What the scale is multiplied by when it grows. */
  public double getGrowthFactor() {
    return growthFactor;
  }

  /** Takes effect at the next update. As in torch, any value is accepted. */
  public void setGrowthFactor(double growthFactor) {
    this.growthFactor = growthFactor;
  }

  /** What the scale is multiplied by after an overflow. */
  public double getBackoffFactor() {
    return backoffFactor;
  }

  /** Takes effect at the next update. As in torch, any value is accepted. */
  public void setBackoffFactor(double backoffFactor) {
    this.backoffFactor = backoffFactor;
  }

  /** How many clean updates in a row bring growth. */
  public int getGrowthInterval() {
    return growthInterval;
  }

  /** As in torch, an interval that the tracker has passed brings no growth until an overflow. */
  public void setGrowthInterval(int growthInterval) {
    this.growthInterval = growthInterval;
  }

  /** False if every call just passes through. */
  public boolean isEnabled() {
    return enabled;
  }

  /** What to save, after {@link #update()}: a pending overflow is not part of it. */
  public State state() {
    return new State(scale, growthFactor, backoffFactor, growthInterval, growthTracker);
  }

  /** Takes over a saved state. A disabled scaler ignores it. */
  public void load(State state) {
    if (!enabled) {
      return;
    }
    setScale(state.scale());
    growthFactor = state.growthFactor();
    backoffFactor = state.backoffFactor();
    growthInterval = state.growthInterval();
    growthTracker = state.growthTracker();
  }

  private void setScale(double value) {
    if (Double.isFinite(value) && Math.abs(value) > Float.MAX_VALUE) {
      throw new IllegalArgumentException(
          "A scale of " + value + " does not fit a float32. Use a smaller one.");
    }
    scale = started ? (float) value : value;
  }

  private void requireStarted(String call) {
    if (!started) {
      throw new IllegalStateException(
          call + "() came before any scaled loss. Call scale(loss) first.");
    }
  }

  /** The settings of a new scaler. */
  public static final class Builder {
    private double initScale = 65536;
    private double growthFactor = 2;
    private double backoffFactor = 0.5;
    private int growthInterval = 2000;
    private boolean enabled = true;

    private Builder() {}

    /** The first scale; 65536 by default. */
    public Builder initScale(double initScale) {
      this.initScale = initScale;
      return this;
    }

    /** Above 1; 2 by default. */
    public Builder growthFactor(double growthFactor) {
      this.growthFactor = growthFactor;
      return this;
    }

    /** Below 1; 0.5 by default. */
    public Builder backoffFactor(double backoffFactor) {
      this.backoffFactor = backoffFactor;
      return this;
    }

    /** How many clean updates in a row bring growth; 2000 by default. */
    public Builder growthInterval(int growthInterval) {
      this.growthInterval = growthInterval;
      return this;
    }

    /** With false every call passes through, so that one loop serves all precisions. */
    public Builder enabled(boolean enabled) {
      this.enabled = enabled;
      return this;
    }

    /**
     * A new scaler.
     *
     * @throws IllegalArgumentException if it is enabled and a setting is out of range
     */
    public GradScaler build() {
      if (enabled && !(growthFactor > 1)) {
        throw new IllegalArgumentException("growthFactor must be above 1, not " + growthFactor);
      }
      if (enabled && !(backoffFactor < 1)) {
        throw new IllegalArgumentException("backoffFactor must be below 1, not " + backoffFactor);
      }
      return new GradScaler(this);
    }
  }
}
