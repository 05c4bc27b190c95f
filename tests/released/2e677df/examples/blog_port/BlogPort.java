import ampparity.bridge.AmpPort;
import java.util.IdentityHashMap;
import java.util.Map;
import org.bytedeco.pytorch.Optimizer;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.bytedeco.pytorch.global.torch.ScalarType;

/** A port that looks right and is wrong on purpose. Do not train with it. */
public class BlogPort implements AmpPort {
  @Override
  public AutoCloseable autocast(
      DeviceType device, ScalarType dtype, boolean enabled, Boolean cacheEnabled) {
    if (!enabled) {
      return () -> {}; // Fault: a disabled region neither switches autocast off nor counts.
    }
    boolean wasEnabled = torch.is_autocast_enabled(device);
    ScalarType oldDtype = torch.get_autocast_dtype(device).intern();
    ScalarType newDtype = dtype == null ? oldDtype : dtype;
    if (device == DeviceType.CPU && newDtype == ScalarType.Half) {
      newDtype = ScalarType.BFloat16; // Fault: float16 on the CPU silently becomes bfloat16.
    }
    torch.set_autocast_dtype(device, newDtype); // Fault: any dtype is accepted.
    torch.set_autocast_enabled(device, true); // Fault: CUDA is enabled without a GPU.
    if (cacheEnabled != null) {
      torch.set_autocast_cache_enabled(cacheEnabled); // Fault: the old flag is not saved.
    }
    torch.increment_nesting();
    return () -> {
      torch.decrement_nesting();
      torch.clear_cache(); // Fault: at every exit, not only the outermost.
      torch.set_autocast_enabled(device, wasEnabled);
      torch.set_autocast_dtype(device, oldDtype);
    };
  }

  @Override
  public Scaler newScaler(Settings settings) {
    return new BlogScaler(settings);
  }

  // Fault: there is no unscale and no saved state, so no gradient clipping and no resuming.
  private static final class BlogScaler implements Scaler {
    private final Map<Optimizer, TensorVector> parameters = new IdentityHashMap<>();
    private final boolean enabled;
    private final float growthFactor; // Fault: both factors are floats, not doubles.
    private final float backoffFactor;
    private final int growthInterval;
    private float scale; // Fault: torch keeps the double until the first scaled loss.
    private int tracker;
    private boolean overflowed;

    BlogScaler(Settings settings) {
      enabled = settings.enabled();
      growthFactor = (float) settings.growthFactor(); // Fault: any factor is accepted.
      backoffFactor = (float) settings.backoffFactor();
      growthInterval = settings.growthInterval();
      scale = (float) settings.initScale();
    }

    @Override
    public Tensor scale(Tensor loss) {
      // Fault: a Scalar does not promote a 0-dim float16 loss, which then overflows.
      return enabled ? loss.mul(new Scalar(scale)) : loss;
    }

    // Fault: a second step, a step with no gradients and float16 gradients are all accepted.
    @Override
    public void step(Optimizer optimizer) {
      if (!enabled) {
        optimizer.step();
        return;
      }
      // Fault: the parameters are kept apart from the optimizer, so the two can disagree.
      Tensor[] kept = parameters.computeIfAbsent(optimizer, BlogScaler::parametersOf).get();
      overflowed = false; // Fault: one flag, so a second optimizer erases the first one's.
      for (Tensor parameter : kept) {
        Tensor gradient = parameter.grad();
        if (gradient.defined()) {
          // Fault: isfinite throws on a sparse gradient.
          overflowed |= !gradient.isfinite().all().item_bool();
        }
      }
      for (Tensor parameter : kept) {
        Tensor gradient = parameter.grad();
        if (gradient.defined() && overflowed) {
          gradient.zero_(); // Fault: the gradients of a skipped step are zeroed, not unscaled.
        } else if (gradient.defined()) {
          gradient.mul_(new Scalar(1 / scale)); // Fault: for bfloat16, the Scalar is rounded.
        }
      }
      if (!overflowed) {
        optimizer.step();
      }
    }

    // Fault: an update with no step is accepted, and the overflow flag is never cleared here.
    @Override
    public void update() {
      if (!enabled) {
        return;
      }
      if (overflowed) {
        scale = Math.max(scale * backoffFactor, 1); // Fault: a floor, which can raise the scale.
        tracker = 0;
      } else if (++tracker >= growthInterval) { // Fault: torch grows only on equality.
        scale *= growthFactor; // Fault: it can grow to infinity.
        tracker = 0;
      }
    }

    @Override
    public double getScale() {
      return scale; // Fault: a disabled scaler must report 1.
    }

    private static TensorVector parametersOf(Optimizer optimizer) {
      TensorVector all = new TensorVector().retainReference(); // outlives this call's scope
      for (long i = 0; i < optimizer.param_groups().size(); i++) {
        for (Tensor parameter : optimizer.param_groups().get(i).params().get()) {
          all.push_back(parameter);
        }
      }
      return all;
    }
  }
}
