package ampparity.training;

import ampparity.amp.Autocast;
import ampparity.training.Graph.Branch;
import ampparity.training.Graph.Node;
import java.util.ArrayDeque;
import java.util.ArrayList;
import java.util.Deque;
import java.util.List;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.pytorch.GenericList;
import org.bytedeco.pytorch.GradMode;
import org.bytedeco.pytorch.IValue;
import org.bytedeco.pytorch.IValueVector;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;

/**
 * This is one run of a graph, with all that the run changes. So threads share nothing but the
 * weights. What it makes joins the current scope.
 */
final class Frame {
  final IValueVector stack = new IValueVector();
  final Boxes boxes = new Boxes();
  final Deque<Autocast> regions = new ArrayDeque<>();

  final Detail detail; // null unless the run is recorded in detail
  Graph.Place place; // of the node that runs

  /** A slot has a number, or a cell with a tensor or a list of tensors. */
  private final Object[] slots;

  // Cells are used again, since making one takes as long as a small operator.
  private final Deque<IValue> emptyCells = new ArrayDeque<>();
  private final IValue none = new IValue();
  private final List<Pointer> lists = new ArrayList<>();
  private final Inputs inputs;
  private Branch next;
  private Outputs outputs;

  private Frame(Graph graph, Inputs inputs, Detail detail) {
    this.detail = detail;
    this.inputs = inputs;
    slots = new Object[graph.slots()];
    next = graph.start();
    for (int i = 0; i < inputs.tensors().size(); i++) {
      slots[i] = new IValue(inputs.tensors().get(i));
    }
  }

  /** However it ends, the regions and the grad mode are then the caller's again. */
  static Outputs run(Graph graph, Inputs inputs, Detail detail) {
    boolean hadGradients = GradMode.is_enabled();
    Frame frame = new Frame(graph, inputs, detail);
    try {
      while (frame.outputs == null) {
        frame.follow(frame.next);
      }
      return frame.outputs;
    } finally {
      GradMode.set_enabled(hadGradients);
      frame.regions.forEach(Autocast::close);
    }
  }

  private void follow(Branch branch) {
    for (int slot = 0; slot < slots.length; slot++) {
      if (slots[slot] != null && !branch.needs().contains(slot)) {
        free(slot);
      }
    }
    for (Node node : branch.nodes()) {
      run(node);
      for (int slot : node.spent()) {
        free(slot);
      }
    }
  }

  private void run(Node node) {
    place = node.place();
    try {
      node.action().accept(this);
    } catch (Condition.Unmet unmet) {
      throw inputs.unfit(unmet.getMessage() + ", in " + node.place());
    } catch (RuntimeException e) {
      throw new IllegalArgumentException(
          "%s failed in %s: %s. The model was given %s."
              .formatted(node.op(), node.place(), Libtorch.reasonOf(e), inputs),
          e);
    }
  }

  private void free(int slot) {
    if (slots[slot] instanceof IValue cell) {
      emptyCells.push(cell.put(none));
    }
    slots[slot] = null;
  }

  Object number(int slot) {
    return slots[slot];
  }

  void setNumber(int slot, Object number) {
    slots[slot] = number;
  }

  IValue cell(int slot) {
    return (IValue) slots[slot];
  }

  /** Returns the slot's cell, which holds None. */
  IValue newCell(int slot) {
    IValue cell = emptyCells.isEmpty() ? new IValue() : emptyCells.pop();
    slots[slot] = cell;
    return cell;
  }

  void setCopy(int slot, IValue value) {
    newCell(slot).swap(stack.push_back(value).back());
    stack.clear();
  }

  void setTensor(int slot, Tensor tensor) {
    try (IValue box = new IValue(tensor)) {
      newCell(slot).swap(box);
    }
  }

  /** Returns it as an argument, which lets go of its tensors when the stack is cleared. */
  IValue lend(GenericList list) {
    try (list) {
      IValue box = new IValue(list);
      lists.add(box);
      return box;
    }
  }

  void clearStack() {
    stack.clear();
    lists.forEach(Pointer::close);
    lists.clear();
  }

  void goOnWith(Branch branch) {
    next = branch;
  }

  void finish(List<String> names, List<Tensor> tensors) {
    outputs = new Outputs(names, new TensorVector(tensors.toArray(Tensor[]::new)));
  }
}
