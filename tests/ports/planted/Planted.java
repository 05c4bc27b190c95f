import ampparity.amp.GradScaler;
import ampparity.amp.JavaOptimizer;
import ampparity.bridge.AmpPort;
import ampparity.bridge.BundledPort;
import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Deque;
import java.util.List;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Optimizer;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.bytedeco.pytorch.global.torch.ScalarType;

/** Our port, with the fault that a file names. It has no saved state. */
public class Planted implements AmpPort {
  private static final List<Tensor> KEPT = new ArrayList<>();
  private static final TensorVector NATIVE = new TensorVector().retainReference();
  private static final Tensor ONE_HANDLE = new Tensor().retainReference();
  private static boolean anyWasSkipped;
  private String fault = "";

  @Override
  public AutoCloseable autocast(
      DeviceType device, ScalarType dtype, boolean enabled, Boolean cacheEnabled) {
    if (fault.equals("keeps a tensor for each region")) {
      KEPT.add(torch.ones(1).retainReference());
    }
    return new BundledPort().autocast(device, dtype, enabled, cacheEnabled);
  }

  @Override
  public Scaler newScaler() {
    readFault();
    int interval = fault.equals("a default interval of 1000") ? 1000 : 2000;
    return new Faulty(GradScaler.builder().guarded(false).growthInterval(interval).build());
  }

  @Override
  public Scaler newScaler(Settings settings) {
    readFault();
    anyWasSkipped = false;
    return new Faulty(
        GradScaler.builder()
            .guarded(false)
            .initScale(settings.initScale())
            .growthFactor(settings.growthFactor())
            .backoffFactor(settings.backoffFactor())
            .growthInterval(settings.growthInterval())
            .enabled(settings.enabled())
            .build());
  }

  private void readFault() {
    try {
      fault = Files.readString(Path.of(System.getenv("PLANTED")));
    } catch (IOException e) {
      throw new UncheckedIOException(e);
    }
  }

  private final class Faulty implements Scaler {
    private final GradScaler scaler;
    private final Deque<Tensor> lastLosses = new ArrayDeque<>();
    private Tensor sum;
    private double lastRead;

    Faulty(GradScaler scaler) {
      this.scaler = scaler;
      lastRead = scaler.getScale();
    }

    @Override
    public Tensor scale(Tensor loss) {
      Tensor scaled = scaler.scale(loss);
      switch (fault) {
        case "changes the caller's loss" -> {
          try (Tensor values = loss.data()) {
            values.zero_();
          }
        }
        case "is right only if the scale is read" -> {
          if ((float) lastRead != (float) scaler.getScale()) {
            return loss.mul(new org.bytedeco.pytorch.Scalar(lastRead));
          }
        }
        case "sums the losses, graphs and all" -> {
          Tensor old = sum;
          sum = (old == null ? loss.sum() : old.add(loss)).retainReference();
          if (old != null) {
            old.close();
          }
        }
        case "returns one handle for every loss" -> {
          return ONE_HANDLE.put(scaled);
        }
        case "keeps the last 500 losses" -> {
          lastLosses.add(loss.detach().retainReference());
          if (lastLosses.size() > 500) {
            lastLosses.remove().close();
          }
        }
        default -> {}
      }
      return scaled;
    }

    @Override
    public void unscale(Optimizer optimizer) {
      scaler.unscale(optimizer);
    }

    @Override
    public void step(Optimizer optimizer) {
      if (fault.equals("needs the caller's scope")) {
        torch.ones(1);
      }
      try (PointerScope scope = new PointerScope()) {
        Tensor weight = optimizer.param_groups().get(0).params().get(0);
        if (fault.equals("unscales into new tensors") && weight.grad().defined()) {
          weight.mutable_grad().put(weight.grad().clone());
        }
        boolean isTaken = scaler.step(optimizer);
        anyWasSkipped |= !isTaken;
        afterStep(optimizer, weight, isTaken);
      }
    }

    private void afterStep(Optimizer optimizer, Tensor weight, boolean isTaken) {
      Tensor before = weight.detach().clone();
      switch (isTaken ? fault : "skipped: " + fault) {
        case "retains a tensor at each step" -> torch.ones(1).retainReference();
        case "fills a native vector" -> NATIVE.push_back(before);
        case "skipped: keeps the skipped gradients" -> KEPT.add(before.retainReference());
        case "skipped: steps, and puts the weights back" -> {
          optimizer.step();
          weight.data().copy_(before);
        }
        case "skipped: steps on zeros" -> {
          Tensor gradient = weight.grad().clone();
          weight.grad().zero_();
          optimizer.step();
          weight.grad().copy_(gradient);
        }
        default -> {}
      }
    }

    @Override
    public void unscaleFused(JavaOptimizer optimizer) {
      scaler.unscale(optimizer);
    }

    @Override
    public void stepFused(JavaOptimizer optimizer) {
      if (!scaler.step(optimizer) && fault.equals("hands a fused optimizer no overflow")) {
        optimizer.stepScaled(null, false);
      }
    }

    @Override
    public void update() {
      if (fault.equals("leaves a guard open")) {
        new org.bytedeco.pytorch.NoGradGuard();
      }
      if (fault.equals("static overflow flags") && anyWasSkipped && scaler.isEnabled()) {
        scaler.update(scaler.getScale() * scaler.getBackoffFactor());
      } else {
        scaler.update();
      }
      anyWasSkipped = false;
    }

    @Override
    public double getScale() {
      return lastRead = scaler.getScale();
    }
  }
}
