package ampparity.amp;

import java.io.IOException;
import java.io.InputStream;
import java.io.UncheckedIOException;
import java.lang.ref.Reference;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Set;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.CompilationUnit;
import org.bytedeco.pytorch.Function;
import org.bytedeco.pytorch.GradMode;
import org.bytedeco.pytorch.IValueVector;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.QualifiedName;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.ScalarTypeOptional;
import org.bytedeco.pytorch.StringTensorDict;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorOptions;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.ScalarType;

/**
 * This is all that the scaler asks of libtorch. Each method frees what it creates, but for its
 * result.
 */
final class Kernels {
  private static final Function UNSCALE = compile(false);
  private static final Function CHECK = compile(true);

  private Kernels() {}

  static Tensor multiply(Tensor loss, float scale) {
    if (loss.isNull()) {
      throw new IllegalStateException("This loss is closed. Scale it before its scope ends.");
    }
    Tensor factor;
    try (PointerScope scope = new PointerScope()) {
      // A tensor and not a Scalar, so that a 0-dim float16 loss is promoted to float32.
      TensorOptions options =
          new TensorOptions(loss.device()).dtype(new ScalarTypeOptional(ScalarType.Float));
      factor = torch.scalar_tensor(new Scalar(scale), options).retainReference();
    }
    try (factor) {
      return loss.mul(factor);
    }
  }

  static boolean isLibtorch210() {
    try (BytePointer config = torch.show_config()) {
      return config.getString().contains("TORCH_VERSION=2.10.");
    }
  }

  static Found unscale(Target target, float inverseScale) {
    return run(UNSCALE, target, inverseScale);
  }

  /** This is for a fused optimizer, which unscales by itself and so can take float16 gradients. */
  static Found check(Target target) {
    return run(CHECK, target, 1);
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

  /**
   * The walk over the parameters runs in TorchScript: from Java each costs several JNI calls. The
   * two settings of the thread are put back by hand, since a guard object costs as much as a
   * tensor.
   */
  private static Found run(Function function, Target target, float inverseScale) {
    Arguments arguments = Arguments.ofThisThread();
    boolean gradWasEnabled = GradMode.is_enabled();
    boolean wasOptimizing = torch.getGraphExecutorOptimize();
    try (PointerScope scope = new PointerScope()) {
      GradMode.set_enabled(false);
      torch.setGraphExecutorOptimize(false);
      target.addParametersTo(arguments.parameters);
      IValueVector stack = arguments.stack(inverseScale);
      function.run(stack);
      return switch ((int) stack.get(0).toInt()) {
        case 0 -> Found.NOTHING;
        case 1 -> Found.FINITE;
        case 2 -> Found.OVERFLOW;
        default ->
            throw new IllegalArgumentException(
                "Only float32 and float64 gradients can be unscaled, and on the CPU bfloat16 ones;"
                    + " never float16. Keep the parameters in float32.");
      };
    } finally {
      arguments.clear();
      GradMode.set_enabled(gradWasEnabled);
      torch.setGraphExecutorOptimize(wasOptimizing);
      Reference.reachabilityFence(target);
    }
  }

  private static Function compile(boolean takesHalf) {
    try (QualifiedName name = new QualifiedName("unscale");
        InputStream file = Kernels.class.getResourceAsStream("unscale.torchscript")) {
      String source =
          new String(file.readAllBytes(), StandardCharsets.UTF_8)
              .replace("TAKES_HALF", takesHalf ? "True" : "False")
              .replace("UNDEFINED", Byte.toString(ScalarType.Undefined.value));
      CompilationUnit unit = torch.compile(source);
      // Code, like a class, lives as long as the process: no scope or collection may free it.
      unit.retainReference().deallocate(false);
      return unit.get_function(name);
    } catch (IOException e) {
      throw new UncheckedIOException(e);
    }
  }
}
