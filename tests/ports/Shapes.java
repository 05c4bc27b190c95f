import ampparity.bridge.AmpPort;
import java.util.Set;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.bytedeco.pytorch.global.torch.ScalarType;

/** Only a schedule, with fixed factors and a floor of 1, below which it refuses to start. */
public class Shapes implements AmpPort {
  @Override
  public AutoCloseable autocast(DeviceType device, ScalarType dtype, boolean on, Boolean cache) {
    return null;
  }

  @Override
  public Scaler newScaler(Settings settings) {
    return null;
  }

  @Override
  public Set<String> lacks() {
    return Set.of("factors");
  }

  @Override
  public ScaleSchedule newSchedule(Settings settings) {
    if (!(settings.initScale() >= 1)) {
      throw new IllegalArgumentException();
    }
    return new ScaleSchedule() {
      private float scale = (float) settings.initScale();
      private int clean;

      @Override
      public void update(boolean foundInf) {
        clean = foundInf ? 0 : clean + 1;
        if (foundInf) {
          scale = Math.max(scale / 2, 1);
        } else if (clean == settings.growthInterval()) {
          scale = Float.isFinite(scale * 2) ? scale * 2 : scale;
          clean = 0;
        }
      }

      @Override
      public double getScale() {
        return scale;
      }
    };
  }
}
