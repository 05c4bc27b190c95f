package ampparity.bridge;

import ampparity.amp.Autocast;
import ampparity.amp.GradScaler;
import ampparity.amp.JavaOptimizer;
import java.util.Optional;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.Optimizer;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.bytedeco.pytorch.global.torch.ScalarType;

/** This is our port, which is plugged in like anyone's. */
public final class BundledPort implements AmpPort {
  @Override
  public AutoCloseable autocast(
      DeviceType device, ScalarType dtype, boolean enabled, Boolean cacheEnabled) {
    return Autocast.open(device, dtype, enabled, cacheEnabled);
  }

  @Override
  public Scaler newScaler(Settings settings) {
    return new Forwarding(
        builder()
            .initScale(settings.initScale())
            .growthFactor(settings.growthFactor())
            .backoffFactor(settings.backoffFactor())
            .growthInterval(settings.growthInterval())
            .enabled(settings.enabled())
            .build());
  }

  @Override
  public Scaler newScaler() {
    return new Forwarding(builder().build());
  }

  /** {@code amp-parity check --profile torch,...} hands its options over as properties. */
  private static GradScaler.Builder builder() {
    GradScaler.Builder builder = GradScaler.builder().guarded(false);
    option("min_scale").map(Double::valueOf).ifPresent(builder::minScale);
    option("max_scale").map(Double::valueOf).ifPresent(builder::maxScale);
    option("hysteresis").map(Integer::valueOf).ifPresent(builder::hysteresis);
    option("max_consecutive_skips").map(Long::valueOf).ifPresent(builder::maxConsecutiveSkips);
    return builder;
  }

  private static Optional<String> option(String name) {
    return Optional.ofNullable(System.getProperty("ampparity." + name));
  }

  private record Forwarding(GradScaler scaler) implements Scaler {
    @Override
    public Tensor scale(Tensor loss) {
      return scaler.scale(loss);
    }

    @Override
    public void step(Optimizer optimizer) {
      if (!scaler.step(optimizer)) {
        nameTheOverflows();
      }
    }

    @Override
    public void stepFused(JavaOptimizer optimizer) {
      scaler.step(optimizer);
    }

    @Override
    public void unscaleFused(JavaOptimizer optimizer) {
      scaler.unscale(optimizer);
    }

    /** A loop may do this after a skip. No op asks for it, but it must not leak either. */
    private void nameTheOverflows() {
      try (Module model = new Module();
          Tensor weight = torch.ones(1)) {
        model.register_parameter("weight", weight);
        scaler.overflowedParameters(model);
      }
    }

    @Override
    public void update() {
      scaler.update();
    }

    @Override
    public void update(double newScale) {
      scaler.update(newScale);
    }

    @Override
    public double getScale() {
      return scaler.getScale();
    }

    @Override
    public void unscale(Optimizer optimizer) {
      scaler.unscale(optimizer);
    }

    @Override
    public GradScaler.State state() {
      return scaler.state();
    }

    @Override
    public void load(GradScaler.State state) {
      scaler.load(state);
    }

    @Override
    public double getGrowthFactor() {
      return scaler.getGrowthFactor();
    }

    @Override
    public void setGrowthFactor(double growthFactor) {
      scaler.setGrowthFactor(growthFactor);
    }

    @Override
    public double getBackoffFactor() {
      return scaler.getBackoffFactor();
    }

    @Override
    public void setBackoffFactor(double backoffFactor) {
      scaler.setBackoffFactor(backoffFactor);
    }

    @Override
    public int getGrowthInterval() {
      return scaler.getGrowthInterval();
    }

    @Override
    public void setGrowthInterval(int growthInterval) {
      scaler.setGrowthInterval(growthInterval);
    }
  }
}
