package ampparity.training;

import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.StringJoiner;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.pytorch.Tensor;

/** This is what an exported model is given. The names are null if it is given by position. */
record Inputs(List<String> names, List<Tensor> tensors) {
  static Inputs of(Tensor[] tensors) {
    return new Inputs(null, Arrays.asList(Objects.requireNonNull(tensors, "inputs"))).checked();
  }

  static Inputs of(Map<String, Tensor> named) {
    Objects.requireNonNull(named, "inputs");
    return new Inputs(new ArrayList<>(named.keySet()), new ArrayList<>(named.values())).checked();
  }

  /** Returns the tensors in the order of these names, or null if they are other inputs. */
  Inputs inTheOrderOf(List<String> wanted) {
    if (wanted.size() != tensors.size() || (names != null && !names.containsAll(wanted))) {
      return null;
    }
    return names == null
        ? this
        : new Inputs(wanted, wanted.stream().map(names::indexOf).map(tensors::get).toList());
  }

  IllegalArgumentException unfit(String condition) {
    return new IllegalArgumentException(
        "This model's graph is right only if %s. It was given %s. Export it with such a batch."
            .formatted(condition, this));
  }

  @Override
  public String toString() {
    StringJoiner words = new StringJoiner(", ").setEmptyValue("nothing");
    for (int i = 0; i < tensors.size(); i++) {
      Tensor tensor = tensors.get(i);
      String shape = tensor.is_nested() ? "[nested]" : Arrays.toString(tensor.shape());
      words.add((names == null ? "" : names.get(i) + ": ") + Summary.dtypeOf(tensor) + shape);
    }
    return words.toString();
  }

  private Inputs checked() {
    for (int i = 0; i < tensors.size(); i++) {
      Tensor tensor = tensors.get(i);
      if (Pointer.isNull(tensor) || !tensor.defined()) {
        throw refusal(i, "is null, closed or undefined. Give a tensor, or leave the input out.");
      }
      if (!tensor.is_cpu()) {
        throw refusal(i, "is not on the CPU, where exported models run. Move it there.");
      }
    }
    return this;
  }

  private IllegalArgumentException refusal(int index, String problem) {
    Object name = names == null ? index : names.get(index);
    return new IllegalArgumentException("The input " + name + " " + problem);
  }
}
