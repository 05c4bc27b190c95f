package ampparity.training;

import java.util.List;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.pytorch.Dispatcher;
import org.bytedeco.pytorch.GenericList;
import org.bytedeco.pytorch.IValue;
import org.bytedeco.pytorch.IValueVector;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorList;

/** This calls the operators that the binding lacks. What it makes joins the current scope. */
final class Unbound {
  private Unbound() {}

  /** Returns the results. Give every argument, since libtorch does not count them. */
  static IValueVector call(String operator, String overload, IValue... arguments) {
    IValueVector stack = new IValueVector(arguments);
    Dispatcher.singleton().findSchemaOrThrow(operator, overload).callBoxed(stack);
    return stack;
  }

  static IValue list(List<Tensor> tensors) {
    TensorList list = new TensorList();
    tensors.forEach(list::push_back);
    // A List<Tensor> is a GenericList in all but name, and only that makes an IValue.
    return new IValue(new GenericList((Pointer) list));
  }
}
