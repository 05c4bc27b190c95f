package ampparity.amp;

import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Set;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.ScalarTypeOptional;
import org.bytedeco.pytorch.StringTensorDict;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorOptions;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.ScalarType;

/** This is what the scaler asks of libtorch, apart from {@link Unscaler}. */
final class Kernels {
  private Kernels() {}

  static Tensor multiply(Tensor loss, float scale) {
    if (loss.isNull()) {
      throw new IllegalStateException("This loss is closed. Scale it before its scope ends.");
    }
    Tensor factor;
    try (PointerScope scope = new PointerScope()) {
      // A tensor and not a Scalar, so that a 0-dim float16 loss is promoted to float32.
      factor = float32(scale, loss).retainReference();
    }
    try (factor) {
      return loss.mul(factor);
    }
  }

  /** Returns a 0-dim tensor on the device of the other. A scope is open. */
  static Tensor float32(float value, Tensor beside) {
    TensorOptions options =
        new TensorOptions(beside.device()).dtype(new ScalarTypeOptional(ScalarType.Float));
    return torch.scalar_tensor(new Scalar(value), options);
  }

  static boolean isLibtorch210() {
    try (BytePointer config = torch.show_config()) {
      return config.getString().contains("TORCH_VERSION=2.10.");
    }
  }

  static List<String> overflowedParameters(Module model) {
    try (PointerScope scope = new PointerScope()) {
      List<String> names = new ArrayList<>();
      Set<Long> seen = new HashSet<>();
      StringTensorDict parameters = model.named_parameters();
      for (long i = 0; i < parameters.size(); i++) {
        Tensor gradient = parameters.get(i).value().grad();
        if (gradient.defined()
            && seen.add(gradient.unsafeGetTensorImpl().address())
            && !isFinite(storedValues(gradient))) {
          names.add(parameters.get(i).key().getString(StandardCharsets.UTF_8));
        }
      }
      return names;
    }
  }

  static Tensor storedValues(Tensor gradient) {
    return gradient.is_sparse() ? gradient._values() : gradient;
  }

  static boolean isFinite(Tensor values) {
    return values.isfinite().all().item_bool();
  }
}
