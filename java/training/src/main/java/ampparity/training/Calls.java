package ampparity.training;

import ampparity.training.Graph.Place;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.function.Predicate;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.pytorch.GradMode;
import org.bytedeco.pytorch.IValue;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.bytedeco.pytorch.global.torch.ScalarType;

/** These are the ways to call a model of version 2. It runs the graph of the one that fits. */
final class Calls implements ExportedModel.Program {
  private record Input(String name, ScalarType dtype, int rank) {
    boolean fits(Tensor tensor) {
      return tensor.dim() == rank && tensor.scalar_type().value == dtype.value;
    }

    @Override
    public String toString() {
      return "%s: %s of rank %d".formatted(name, Summary.nameOf(dtype), rank);
    }
  }

  /** It has either a graph or a refusal. */
  private record Call(
      boolean training,
      boolean gradients,
      Precision precision,
      List<Input> inputs,
      Graph graph,
      String refusal) {

    /** Returns them in the order of its graph, or null if they are not what it takes. */
    Inputs fitted(Inputs given) {
      Inputs ordered = given.inTheOrderOf(inputs.stream().map(Input::name).toList());
      boolean fits =
          ordered != null
              && IntStream.range(0, inputs.size())
                  .allMatch(i -> inputs.get(i).fits(ordered.tensors().get(i)));
      return fits ? ordered : null;
    }
  }

  /** The inputs are a graph's first values, so their number is part of its meaning. */
  private record Use(int graph, int inputs) {}

  private static final int MOST_CALLS = 1024;
  private static final int MOST_DIMENSIONS = 64;

  private final Precision precision;
  private final List<IValue> weights;
  private final Boxes constants = new Boxes();
  private final List<Call> calls = new ArrayList<>();

  Calls(Field description, Precision precision, List<Tensor> weights) {
    this.precision = precision;
    this.weights = weights.stream().map(IValue::new).toList();
    List<Place> places = description.get("places").items().stream().map(Calls::place).toList();
    List<Field> graphs = description.get("graphs").items();
    List<Field> described = description.get("calls").items();
    description.require(described.size() <= MOST_CALLS, "has over " + MOST_CALLS + " calls");
    Map<Use, Graph> read = new HashMap<>();
    for (Field call : described) {
      List<Input> inputs = inputs(call.get("inputs"));
      Field refusal = call.get("refusal");
      Graph graph = null;
      if (refusal.isNull()) {
        graph =
            read.computeIfAbsent(
                new Use(call.get("graph").index(graphs.size()), inputs.size()),
                use ->
                    GraphReader.read(
                        graphs.get(use.graph()),
                        new Arguments(this.weights, constants, use.inputs()),
                        places));
      }
      calls.add(
          new Call(
              call.get("training").truth(),
              call.get("gradients").truth(),
              call.get("precision").oneOf(Literals.PRECISIONS),
              inputs,
              graph,
              refusal.isNull() ? null : refusal.text()));
    }
    description.require(
        read.keySet().stream().map(Use::graph).distinct().count() == graphs.size(),
        "has a graph that belongs to no call");
  }

  @Override
  public Outputs run(boolean isTraining, Inputs inputs, Detail detail) {
    List<Call> possible = inThisState(isTraining);
    for (Call call : possible) {
      Inputs fitted = call.fitted(inputs);
      if (fitted != null && call.refusal() != null) {
        throw new IllegalStateException(call.refusal());
      } else if (fitted != null) {
        return Frame.run(call.graph(), fitted, detail);
      }
    }
    String taken =
        possible.stream()
            .map(call -> call.inputs().stream().map(Input::toString))
            .map(words -> words.collect(Collectors.joining(", ", "(", ")")))
            .distinct()
            .collect(Collectors.joining(" or "));
    throw new IllegalArgumentException(
        "In %s mode this model takes %s. It was given %s. Give it those, or export it with such a batch."
            .formatted(modeOf(isTraining), taken, inputs));
  }

  @Override
  public List<Pointer> parts() {
    List<Pointer> parts = new ArrayList<>(weights);
    parts.addAll(constants.all());
    return parts;
  }

  /** Dtypes that the model read are constants of its graph, so another precision would drift. */
  static IllegalStateException wrongPrecision(Precision exported, Precision open) {
    return new IllegalStateException(
        """
        This model was exported for %s, and autocast is set to %s. Run it inside \
        model.precision().autocast(DeviceType.CPU), or export it for %2$s."""
            .formatted(exported, open));
  }

  private List<Call> inThisState(boolean isTraining) {
    Precision open = Precision.ofTheOpenRegion(DeviceType.CPU);
    boolean gradients = GradMode.is_enabled();
    List<Call> inThisMode = those(calls, call -> call.training() == isTraining);
    List<Call> inThisRegion = those(inThisMode, call -> call.precision() == open);
    if (inThisRegion.isEmpty() && open != precision) {
      throw wrongPrecision(precision, open);
    }
    List<Call> possible = those(inThisRegion, call -> call.gradients() == gradients);
    if (possible.isEmpty()) {
      throw new IllegalStateException(
          """
          This model was not exported for %s mode with gradients %s. Change that with train(), \
          eval() or a NoGradGuard."""
              .formatted(modeOf(isTraining), gradients ? "on" : "off"));
    }
    return possible;
  }

  private static List<Call> those(List<Call> calls, Predicate<Call> condition) {
    return calls.stream().filter(condition).toList();
  }

  private static String modeOf(boolean isTraining) {
    return isTraining ? "training" : "evaluation";
  }

  private static List<Input> inputs(Field field) {
    List<Input> inputs = new ArrayList<>();
    HashSet<String> names = new HashSet<>();
    for (Field input : field.items()) {
      String name = input.get("name").text();
      input.require(names.add(name), "has the name of another");
      inputs.add(
          new Input(
              name,
              input.get("dtype").oneOf(Literals.DTYPES),
              input.get("rank").index(MOST_DIMENSIONS + 1)));
    }
    return inputs;
  }

  private static Place place(Field field) {
    return new Place(field.get("module").text(), field.get("line").text());
  }
}
