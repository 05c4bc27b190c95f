package ampparity.bridge;

import ampparity.amp.GradScaler;
import java.util.ArrayDeque;
import java.util.Deque;
import java.util.List;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.bytedeco.pytorch.global.torch.ScalarType;

/** All that one program makes: its tensors, its scaler, and the open regions of two threads. */
final class World implements AutoCloseable {
  final AmpPort port;
  final Tensors tensors;
  private final boolean hasState;
  private final List<Deque<AutoCloseable>> regions =
      List.of(new ArrayDeque<>(), new ArrayDeque<>());
  int thread;
  AmpPort.Scaler scaler;
  boolean isEnabled;
  GradScaler.State saved;
  Tensor loss;
  Observation.Output output;

  World(AmpPort port, boolean hasState) {
    this.port = port;
    this.hasState = hasState;
    try (PointerScope scope = new PointerScope()) {
      tensors = new Tensors();
    }
  }

  Deque<AutoCloseable> regions() {
    return regions.get(thread);
  }

  Observation after(Op op) {
    Observation seen = new Observation();
    output = null;
    try (PointerScope scope = op.hasScope() ? new PointerScope() : null) {
      op.apply(this);
    } catch (Exception | AssertionError rejection) {
      seen.rejected = true;
      seen.note(rejection);
    }
    try (PointerScope scope = new PointerScope()) {
      seen.output = output;
      if (scaler != null) {
        read("scale", seen, () -> seen.scale = scaler.getScale());
      }
      // A State cannot be empty, as what a disabled scaler saves in torch is.
      if (scaler != null && hasState && isEnabled) {
        read("state", seen, () -> seen.state = scaler.state());
      }
      tensors.describe(seen);
      seen.autocast = Observation.Flags.read();
    }
    return seen;
  }

  void dropLoss() {
    if (loss != null) {
      loss.close();
      loss = null;
    }
  }

  /** On the thread that it is about. The port's faults must not outlive their program. */
  void resetAutocast() {
    while (!regions().isEmpty()) {
      try {
        regions().pop().close();
      } catch (Exception | AssertionError fault) {
        System.err.println("While resetting: " + fault);
      }
    }
    new RegionOp.SetFlags(DeviceType.CPU, ScalarType.BFloat16, false, true).apply(this);
    new RegionOp.SetFlags(DeviceType.CUDA, ScalarType.Half, false, true).apply(this);
    int depth = torch.increment_nesting();
    while (depth != 0) {
      depth = depth > 0 ? torch.decrement_nesting() : torch.increment_nesting();
    }
    torch.clear_cache();
  }

  @Override
  public void close() {
    dropLoss();
    tensors.close();
  }

  private static void read(String field, Observation seen, Runnable reading) {
    try {
      reading.run();
    } catch (RuntimeException | AssertionError thrown) {
      seen.unreadable.add(field);
      seen.note(thrown);
    }
  }
}
