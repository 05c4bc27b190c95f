package ampparity.amp;

import java.io.IOException;
import java.io.InputStream;
import java.io.UncheckedIOException;
import java.lang.ref.Reference;
import java.nio.charset.StandardCharsets;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.CompilationUnit;
import org.bytedeco.pytorch.Function;
import org.bytedeco.pytorch.GenericList;
import org.bytedeco.pytorch.GraphOptimizerEnabledGuard;
import org.bytedeco.pytorch.IValue;
import org.bytedeco.pytorch.IValueVector;
import org.bytedeco.pytorch.NoGradGuard;
import org.bytedeco.pytorch.Optimizer;
import org.bytedeco.pytorch.OptimizerParamGroupVector;
import org.bytedeco.pytorch.QualifiedName;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.ScalarTypeOptional;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorList;
import org.bytedeco.pytorch.TensorOptions;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.ScalarType;

/** All that the scaler asks of libtorch. Each method frees what it creates, but for its result. */
final class Kernels {
  private static final Function UNSCALE = compile("unscale");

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

  /**
   * Checks and unscales in place. The walk over the parameters runs in TorchScript, since from Java
   * each would cost several calls through JNI.
   */
  static Found unscale(Optimizer optimizer, float inverseScale) {
    try (PointerScope scope = new PointerScope();
        NoGradGuard noGrad = new NoGradGuard();
        GraphOptimizerEnabledGuard asWritten = new GraphOptimizerEnabledGuard(false)) {
      IValueVector stack =
          new IValueVector(
              // A List<Tensor> is a GenericList in all but name, and only that makes an IValue.
              new IValue(new GenericList((Pointer) parametersOf(optimizer))),
              new IValue((double) inverseScale),
              new IValue((long) ScalarType.Undefined.value));
      UNSCALE.run(stack);
      return switch ((int) stack.get(0).toInt()) {
        case 0 -> Found.NOTHING;
        case 1 -> Found.FINITE;
        case 2 -> Found.OVERFLOW;
        default ->
            throw new IllegalArgumentException(
                "Only float32, float64 and bfloat16 gradients can be unscaled, and not float16"
                    + " ones. Keep the parameters in float32.");
      };
    } finally {
      Reference.reachabilityFence(optimizer);
    }
  }

  static void step(Optimizer optimizer) {
    try (PointerScope scope = new PointerScope()) {
      optimizer.step();
    }
  }

  /** Of all groups: {@code Optimizer.parameters()} covers only the first. */
  private static TensorList parametersOf(Optimizer optimizer) {
    TensorList parameters = new TensorList();
    OptimizerParamGroupVector groups = optimizer.param_groups();
    for (long i = 0, count = groups.size(); i < count; i++) {
      parameters.append(new TensorList(groups.get(i).params()));
    }
    return parameters;
  }

  private static Function compile(String name) {
    try (PointerScope scope = new PointerScope();
        InputStream source = Kernels.class.getResourceAsStream(name + ".torchscript")) {
      CompilationUnit unit =
          torch.compile(new String(source.readAllBytes(), StandardCharsets.UTF_8));
      // Code, like a class, lives as long as the process: no scope or collection may free it.
      unit.retainReference().deallocate(false);
      return unit.get_function(new QualifiedName(name));
    } catch (IOException e) {
      throw new UncheckedIOException(e);
    }
  }
}
