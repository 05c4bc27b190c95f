package ampparity.training;

import java.io.IOException;
import java.io.InputStream;
import java.io.UncheckedIOException;
import java.nio.charset.StandardCharsets;
import java.util.Locale;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.CompilationUnit;
import org.bytedeco.pytorch.Function;
import org.bytedeco.pytorch.GenericList;
import org.bytedeco.pytorch.GraphOptimizerEnabledGuard;
import org.bytedeco.pytorch.IValue;
import org.bytedeco.pytorch.IValueVector;
import org.bytedeco.pytorch.QualifiedName;
import org.bytedeco.pytorch.TensorList;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch;

/** These are the functions of kernels.torchscript, which reach what the binding does not. */
@SuppressWarnings("ImmutableEnumChecker") // compiled code does not change
enum Script {
  POWER,
  FUSED_ADAM;

  private final Function function = compile(name().toLowerCase(Locale.ROOT));

  /** Uses the C library's pow, which is Python's. {@code Math.pow} may round otherwise. */
  static double power(double base, double exponent) {
    return POWER.run(new IValue(base), new IValue(exponent)).get(0).toDouble();
  }

  static IValue list(TensorVector tensors) {
    // A List<Tensor> is a GenericList in all but name, and only that makes an IValue.
    return new IValue(new GenericList((Pointer) new TensorList(tensors)));
  }

  /** The result joins the current scope. */
  IValueVector run(IValue... arguments) {
    return run(function, arguments);
  }

  /** Runs it as it is written, since TorchScript's optimiser would change the bits. */
  static IValueVector run(Function function, IValue... arguments) {
    try (GraphOptimizerEnabledGuard asWritten = new GraphOptimizerEnabledGuard(false)) {
      IValueVector stack = new IValueVector(arguments);
      function.run(stack);
      return stack;
    }
  }

  private static Function compile(String name) {
    try (PointerScope scope = new PointerScope();
        InputStream source = Script.class.getResourceAsStream("kernels.torchscript")) {
      CompilationUnit unit =
          torch.compile(new String(source.readAllBytes(), StandardCharsets.UTF_8));
      unit.retainReference().deallocate(false); // code lives as long as the process
      return unit.get_function(new QualifiedName(name));
    } catch (IOException e) {
      throw new UncheckedIOException(e);
    }
  }
}
