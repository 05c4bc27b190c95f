package ampparity.amp;

import org.bytedeco.javacpp.Pointer;
import org.bytedeco.pytorch.GenericList;
import org.bytedeco.pytorch.IValue;
import org.bytedeco.pytorch.IValueVector;
import org.bytedeco.pytorch.TensorList;

/**
 * These are the arguments of unscale.torchscript. Each thread uses its own again and again, since
 * by default JavaCPP reads the process's memory use at every allocation. Between calls they hold no
 * tensor.
 */
final class Arguments {
  private static final ThreadLocal<Arguments> OF_THE_THREAD =
      ThreadLocal.withInitial(Arguments::new);

  // All are retained, since the first call may come inside a caller's scope.
  final TensorList parameters = new TensorList().retainReference();
  // A List<Tensor> is a GenericList in all but name, and only that makes an IValue.
  private final IValue list = new IValue(new GenericList((Pointer) parameters)).retainReference();
  private final IValueVector stack = new IValueVector().retainReference();
  private IValue factor = new IValue(1.0).retainReference();

  private Arguments() {}

  static Arguments ofThisThread() {
    return OF_THE_THREAD.get();
  }

  /** Returns the stack with the present parameters. Call it inside a scope. */
  IValueVector stack(double inverseScale) {
    if (Double.compare(factor.toDouble(), inverseScale) != 0) {
      IValue old = factor;
      factor = new IValue(inverseScale).retainReference();
      old.close();
    }
    return stack.push_back(list).push_back(factor);
  }

  void clear() {
    parameters.clear();
    stack.clear();
  }
}
