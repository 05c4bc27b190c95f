package ampparity.training;

import ampparity.training.AtenOperator.SchemaType;
import java.util.List;
import java.util.function.Consumer;
import java.util.function.Function;
import org.bytedeco.pytorch.IValue;
import org.bytedeco.pytorch.IValueVector;

/** This is the one way in which a graph calls the dispatcher. Each result has a slot. */
record AtenCall(AtenOperator operator, List<Function<Frame, IValue>> arguments, List<Integer> slots)
    implements Consumer<Frame> {

  @Override
  public void accept(Frame frame) {
    IValueVector stack = frame.stack;
    for (Function<Frame, IValue> argument : arguments) {
      stack.push_back(argument.apply(frame));
    }
    operator.preconditions().accept(stack);
    if (frame.detail == null) {
      operator.handle().callBoxed(stack);
    } else {
      frame.detail.record(operator, frame.place, stack);
    }
    for (int i = 0; i < slots.size(); i++) {
      IValue result = stack.get(i);
      SchemaType type = operator.results().get(i);
      if (!type.isTensor() && type.item() == null) {
        frame.setNumber(slots.get(i), Boxes.numberIn(result));
      } else if (slots.size() > 1 && type.isTensor() && !result.toTensor().defined()) {
        frame.newCell(slots.get(i)); // which is None, as in Python
      } else {
        frame.newCell(slots.get(i)).swap(result);
      }
    }
    frame.clearStack();
  }
}
