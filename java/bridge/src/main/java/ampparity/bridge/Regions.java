package ampparity.bridge;

import com.google.gson.JsonObject;
import java.util.ArrayDeque;
import java.util.Deque;
import org.bytedeco.pytorch.InferenceMode;
import org.bytedeco.pytorch.NoGradGuard;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.bytedeco.pytorch.global.torch.ScalarType;

/** One thread's open regions. The state is read from libtorch, so a port cannot misreport it. */
final class Regions {
  private final AmpPort port;
  private final Deque<AutoCloseable> open = new ArrayDeque<>();

  Regions(AmpPort port) {
    this.port = port;
  }

  void enter(Request request) {
    open.push(
        port.autocast(
            request.device(),
            request.dtype(),
            request.flag("enabled"),
            request.optionalFlag("cache_enabled")));
  }

  /** try-with-resources makes the same call, whether or not the body threw. */
  void exit() throws Exception {
    open.pop().close();
  }

  void reset() {
    while (!open.isEmpty()) {
      try {
        exit();
      } catch (Exception | AssertionError fault) {
        System.err.println("While resetting: " + fault);
      }
    }
    setFlags(DeviceType.CPU, ScalarType.BFloat16, false, true);
    setFlags(DeviceType.CUDA, ScalarType.Half, false, true);
    int depth = torch.increment_nesting();
    while (depth != 0) {
      depth = depth > 0 ? torch.decrement_nesting() : torch.increment_nesting();
    }
    torch.clear_cache();
  }

  static void setFlags(DeviceType device, ScalarType dtype, boolean enabled, boolean cache) {
    torch.set_autocast_enabled(device, enabled);
    torch.set_autocast_dtype(device, dtype);
    torch.set_autocast_cache_enabled(cache);
  }

  static JsonObject readFlags() {
    JsonObject flags = new JsonObject();
    flags.addProperty("cpu_enabled", torch.is_autocast_enabled(DeviceType.CPU));
    flags.addProperty("cpu_dtype", Dtypes.nameOf(torch.get_autocast_dtype(DeviceType.CPU)));
    flags.addProperty("cuda_enabled", torch.is_autocast_enabled(DeviceType.CUDA));
    flags.addProperty("cuda_dtype", Dtypes.nameOf(torch.get_autocast_dtype(DeviceType.CUDA)));
    flags.addProperty("cache_enabled", torch.is_autocast_cache_enabled());
    torch.increment_nesting(); // the depth has no getter
    flags.addProperty("depth", torch.decrement_nesting());
    return flags;
  }

  static Tensor probe(String operator, Tensor weight) {
    Tensor one = torch.ones(1);
    return switch (operator) {
      case "matmul" -> torch.matmul(one, weight);
      case "no_grad" -> {
        try (NoGradGuard guard = new NoGradGuard()) {
          yield torch.matmul(one, weight);
        }
      }
      case "inference" -> {
        try (InferenceMode guard = new InferenceMode()) {
          yield torch.matmul(one, weight);
        }
      }
      case "frozen" -> torch.matmul(one, weight.detach());
      case "non_leaf" -> torch.matmul(one, weight.clone());
      case "half_input" -> torch.matmul(one.to(ScalarType.Half), weight);
      case "double" -> torch.matmul(one.to(ScalarType.Double), weight.to(ScalarType.Double));
      case "in_place" -> one.unsqueeze(0).clone().addmm_(one.unsqueeze(0), one.unsqueeze(0));
      case "softmax" -> torch.matmul(one, one).softmax(0);
      case "prod" -> torch.matmul(one, one).prod();
      case "cat_half" ->
          torch.cat(new TensorVector(one.to(ScalarType.Half), one.to(ScalarType.Half)));
      default -> throw new IllegalArgumentException("Unknown operator " + operator);
    };
  }
}
