import ampparity.amp.Autocast;
import ampparity.amp.GradScaler;
import ampparity.bridge.AmpPort;
import org.bytedeco.pytorch.Optimizer;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.bytedeco.pytorch.global.torch.ScalarType;

/** Put your own classes in the place of Autocast and GradScaler. */
public class MyPort implements AmpPort {
  @Override
  public AutoCloseable autocast(
      DeviceType device, ScalarType dtype, boolean enabled, Boolean cacheEnabled) {
    return Autocast.open(device, dtype, enabled, cacheEnabled);
  }

  @Override
  public Scaler newScaler(Settings settings) {
    GradScaler scaler =
        GradScaler.builder()
            .guarded(false) // the guard departs from torch on purpose
            .initScale(settings.initScale())
            .growthFactor(settings.growthFactor())
            .backoffFactor(settings.backoffFactor())
            .growthInterval(settings.growthInterval())
            .enabled(settings.enabled())
            .build();
    return new Scaler() {
      @Override
      public Tensor scale(Tensor loss) {
        return scaler.scale(loss);
      }

      @Override
      public void step(Optimizer optimizer) {
        scaler.step(optimizer);
      }

      @Override
      public void update() {
        scaler.update();
      }

      @Override
      public double getScale() {
        return scaler.getScale();
      }
    };
  }
}
