package ampparity.amp;

import ampparity.amp.Iteration.Progress;
import ampparity.amp.Iteration.Stage;
import java.util.List;
import java.util.Objects;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.Optimizer;
import org.bytedeco.pytorch.Tensor;

/**
 * This is dynamic loss scaling: {@code torch.amp.GradScaler}, bit for bit.
 *
 * <pre>{@code
 * scaler.scale(loss).backward();
 * scaler.unscale(optimizer); // only needed before clipping
 * scaler.step(optimizer);
 * scaler.update();
 * }</pre>
 *
 * <p>Where torch's would ruin the weights or stop training in silence, {@link #update()} throws
 * {@link TooManySkipsException}, unless the {@linkplain Builder#guarded guard} is off.
 *
 * <p>A scaler owns no native memory, so it needs no closing and outlives any {@code PointerScope}.
 * It is for one thread at a time. Calls out of order throw {@link IllegalStateException} and leave
 * it usable.
 */
public final class GradScaler {
  private final boolean enabled;
  private final Iteration iteration = new Iteration();
  private final Schedule schedule;

  /**
   * This is what torch's {@code state_dict()} holds.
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

  /**
   * This is how many iterations had an overflow, in any optimizer. torch does not count them.
   *
   * @param total since the start of training
   * @param consecutive since the last clean iteration
   */
  public record Skips(long total, long consecutive) {}

  private GradScaler(boolean enabled, Schedule schedule) {
    this.enabled = enabled;
    this.schedule = schedule;
  }

  /** Returns a builder that starts from torch's defaults. */
  public static Builder builder() {
    return new Builder();
  }

  /**
   * Returns the loss times the scale. The result is the caller's, and joins the caller's scope. A
   * disabled scaler returns the loss itself.
   */
  public Tensor scale(Tensor loss) {
    Objects.requireNonNull(loss, "loss");
    if (!enabled) {
      return loss;
    }
    Tensor scaled = Kernels.multiply(loss, (float) schedule.scale());
    schedule.start();
    return scaled;
  }

  /**
   * Unscales the optimizer's gradients in place and notes any overflow, ahead of {@link #step}: for
   * clipping. At most once for each optimizer between updates.
   *
   * @throws IllegalArgumentException if a gradient is not float32, float64 or, off CUDA, bfloat16
   */
  public void unscale(Optimizer optimizer) {
    unscale(new Target.Stock(optimizer));
  }

  /** Does what {@link #unscale(Optimizer)} does. */
  public void unscale(JavaOptimizer optimizer) {
    unscale(new Target.Custom(optimizer));
  }

  private void unscale(Target target) {
    if (!enabled) {
      return;
    }
    schedule.requireStarted("unscale");
    Progress progress = iteration.progressOf(target);
    if (progress.stage != Stage.READY) {
      throw new IllegalStateException("These gradients are unscaled already. Call update() first.");
    }
    progress.found = inspect(target, true);
    progress.stage = Stage.UNSCALED;
  }

  private Found inspect(Target target, boolean unscales) {
    boolean isUnsafe = schedule.isUnsafe(target);
    Found found =
        unscales
            ? Unscaler.unscale(target, (float) (1 / schedule.scale()))
            : Unscaler.check(target);
    return isUnsafe && found == Found.FINITE ? Found.UNSAFE : found;
  }

  /**
   * Unscales the gradients if that is still to do, and steps the optimizer unless one of them
   * overflowed. At most once for each optimizer between updates.
   *
   * @return false if the step was skipped
   */
  public boolean step(Optimizer optimizer) {
    return step(new Target.Stock(optimizer));
  }

  /**
   * Does what {@link #step(Optimizer)} does. A fused optimizer is handed the scale and the overflow
   * flag.
   */
  public boolean step(JavaOptimizer optimizer) {
    return step(new Target.Custom(optimizer));
  }

  private boolean step(Target target) {
    if (!enabled) {
      target.step();
      return true;
    }
    schedule.requireStarted("step");
    Progress progress = iteration.progressOf(target);
    if (progress.stage == Stage.STEPPED) {
      throw new IllegalStateException("This optimizer has had its step. Call update() first.");
    }
    boolean isScaled = progress.stage == Stage.READY;
    if (target.optimizer() instanceof JavaOptimizer custom && custom.isFused()) {
      progress.found = isScaled ? inspect(target, false) : progress.found;
      custom.stepScaled(isScaled ? (float) schedule.scale() : null, progress.found.isSkip());
    } else {
      if (isScaled) {
        unscale(target);
      }
      if (progress.found == Found.NOTHING) {
        throw new IllegalStateException(
            "This optimizer had no gradients. Call backward() before step().");
      }
      if (progress.found == Found.FINITE) {
        target.step();
      }
    }
    progress.stage = Stage.STEPPED;
    iteration.noteStep(target, progress.found.isSkip());
    return !progress.found.isSkip();
  }

  /**
   * Ends the iteration, once all optimizers have had their step: backs off, or counts to growth.
   *
   * @throws TooManySkipsException if the run cannot go on
   */
  public void update() {
    if (!enabled) {
      return;
    }
    schedule.requireStarted("update");
    Found found = iteration.worstFound();
    if (found == Found.NOTHING) {
      throw new IllegalStateException("No gradients were checked. Call step() before update().");
    }
    iteration.clear();
    schedule.update(found);
  }

  /**
   * Ends the iteration with this scale. A pending overflow brings no backoff; the tracker stays.
   */
  public void update(double newScale) {
    if (!enabled) {
      return;
    }
    schedule.requireStarted("update");
    double before = schedule.scale();
    schedule.setScale(newScale);
    Found found = iteration.worstFound();
    iteration.clear();
    schedule.updateFrom(before, found);
  }

  /** Tells whether this optimizer's last step was skipped. An update does not change the answer. */
  public boolean wasSkipped(Optimizer optimizer) {
    return iteration.wasSkipped(new Target.Stock(optimizer));
  }

  /** Does what {@link #wasSkipped(Optimizer)} does. */
  public boolean wasSkipped(JavaOptimizer optimizer) {
    return iteration.wasSkipped(new Target.Custom(optimizer));
  }

  /**
   * Returns the skips up to the last update. Save them beside {@link #state()}: the guard goes by
   * them.
   */
  public Skips skips() {
    return new Skips(schedule.totalSkips, schedule.consecutiveSkips);
  }

  /** Takes over saved counts. A disabled scaler ignores them. */
  public void loadSkips(Skips skips) {
    if (enabled) {
      schedule.totalSkips = skips.total();
      schedule.consecutiveSkips = skips.consecutive();
    }
  }

  /**
   * Returns the names of the parameters with inf or NaN in their gradient. Ask before clearing
   * those.
   */
  public List<String> overflowedParameters(Module model) {
    return Kernels.overflowedParameters(model);
  }

  /** Returns the current scale, or 1 if the scaler is disabled. */
  public double getScale() {
    return schedule.scale();
  }

  /** Returns what the scale is multiplied by when it grows. */
  public double getGrowthFactor() {
    return schedule.growthFactor;
  }

  /** Takes effect at the next update. As in torch, any value is accepted. */
  public void setGrowthFactor(double growthFactor) {
    schedule.growthFactor = growthFactor;
  }

  /** Returns what the scale is multiplied by after an overflow. */
  public double getBackoffFactor() {
    return schedule.backoffFactor;
  }

  /** Takes effect at the next update. As in torch, any value is accepted. */
  public void setBackoffFactor(double backoffFactor) {
    schedule.backoffFactor = backoffFactor;
  }

  /** Returns how many clean updates in a row bring growth. */
  public int getGrowthInterval() {
    return schedule.growthInterval;
  }

  /** As in torch, an interval that the tracker has passed brings no growth until an overflow. */
  public void setGrowthInterval(int growthInterval) {
    schedule.growthInterval = growthInterval;
  }

  /** Returns false if every call just passes through. */
  public boolean isEnabled() {
    return enabled;
  }

  /**
   * Returns what to save. Call it after {@link #update()}, since a pending overflow is not part of
   * it. A disabled scaler has nothing to save, as in torch, and returns null.
   */
  public State state() {
    if (!enabled) {
      return null;
    }
    return new State(
        schedule.scale(),
        schedule.growthFactor,
        schedule.backoffFactor,
        schedule.growthInterval,
        schedule.growthTracker);
  }

  /**
   * Takes over a saved state. A disabled scaler ignores it.
   *
   * @throws IllegalArgumentException if this scaler is enabled, and the state is a disabled one's
   *     null
   */
  public void load(State state) {
    if (!enabled) {
      return;
    }
    if (state == null) {
      throw new IllegalArgumentException("A disabled scaler saved this state. Skip the load.");
    }
    schedule.load(state);
  }

  /** These are the settings of a new scaler. */
  public static final class Builder {
    private double initScale = 65536;
    private double growthFactor = 2;
    private double backoffFactor = 0.5;
    private int growthInterval = 2000;
    private boolean enabled = true;
    private boolean guarded = true;
    private float minScale = Float.NEGATIVE_INFINITY;
    private float maxScale = Float.POSITIVE_INFINITY;
    private int hysteresis = 1;
    private long maxConsecutiveSkips = Long.MAX_VALUE;

    private Builder() {}

    /** Sets the first scale, which is 65536 by default. */
    public Builder initScale(double initScale) {
      this.initScale = initScale;
      return this;
    }

    /** It must be above 1, and is 2 by default. */
    public Builder growthFactor(double growthFactor) {
      this.growthFactor = growthFactor;
      return this;
    }

    /** It must be below 1, and is 0.5 by default. */
    public Builder backoffFactor(double backoffFactor) {
      this.backoffFactor = backoffFactor;
      return this;
    }

    /** Sets how many clean updates in a row bring growth, which is 2000 by default. */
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
     * The guard is on by default, and changes no bit of a healthy run. It makes an update throw
     * {@link TooManySkipsException} before the scale falls to 2^-24, in the place of a step that
     * unscaling would ruin, and after 50 skips in a row if the scale no longer falls. With false,
     * the scaler is torch's at every scale.
     */
    public Builder guarded(boolean guarded) {
      this.guarded = guarded;
      return this;
    }

    /** Backoff stops here. */
    public Builder minScale(double minScale) {
      this.minScale = (float) minScale;
      return this;
    }

    /** Growth stops here. By default it goes on while the scale is finite. */
    public Builder maxScale(double maxScale) {
      this.maxScale = (float) maxScale;
      return this;
    }

    /** Backs off only from this many overflows in a row on; 1 by default. Each is still skipped. */
    public Builder hysteresis(int hysteresis) {
      this.hysteresis = hysteresis;
      return this;
    }

    /** Makes {@code update()} throw {@link TooManySkipsException} at this many skips in a row. */
    public Builder maxConsecutiveSkips(long maxConsecutiveSkips) {
      this.maxConsecutiveSkips = maxConsecutiveSkips;
      return this;
    }

    /**
     * Returns a new scaler.
     *
     * @throws IllegalArgumentException if it is enabled and a setting is out of range
     */
    public GradScaler build() {
      require(
          growthFactor > 1 || slipsThrough(growthFactor),
          "growthFactor must be above 1, not " + growthFactor);
      require(
          backoffFactor < 1 || slipsThrough(backoffFactor),
          "backoffFactor must be below 1, not " + backoffFactor);
      require(
          minScale <= maxScale && !((float) initScale < minScale || (float) initScale > maxScale),
          "initScale must lie between minScale and maxScale");
      require(
          hysteresis >= 1 && maxConsecutiveSkips >= 1,
          "hysteresis and maxConsecutiveSkips must be at least 1");
      return new GradScaler(
          enabled,
          new Schedule(
              new State(enabled ? initScale : 1, growthFactor, backoffFactor, growthInterval, 0),
              new Schedule.Limits(minScale, maxScale, hysteresis, maxConsecutiveSkips),
              guarded));
    }

    /** After 2.10, torch's test of the factors lets NaN through. */
    private static boolean slipsThrough(double factor) {
      return Double.isNaN(factor) && !Kernels.isLibtorch210();
    }

    private void require(boolean holds, String rule) {
      if (enabled && !holds) {
        throw new IllegalArgumentException(rule);
      }
    }
  }
}
