package ampparity.training;

import ampparity.amp.Autocast;
import java.util.List;
import java.util.Set;
import java.util.function.UnaryOperator;
import java.util.stream.LongStream;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.pytorch.AutoGradMode;
import org.bytedeco.pytorch.CompilationUnit;
import org.bytedeco.pytorch.GenericList;
import org.bytedeco.pytorch.GraphOptimizerEnabledGuard;
import org.bytedeco.pytorch.IValue;
import org.bytedeco.pytorch.IValueVector;
import org.bytedeco.pytorch.QualifiedName;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorList;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.bytedeco.pytorch.global.torch.ScalarType;

/**
 * This runs a model of version 1, whose graph is TorchScript. That cannot open a region or switch
 * gradients off, so it is cut into functions, and a plan says under which flags each runs. Each
 * takes the weights, and a list of slots that holds the inputs and whatever a later one needs.
 */
final class ScriptedProgram implements ExportedModel.Program {
  private final Precision precision;
  private final Set<String> functions;
  private final CompilationUnit code;
  private final IValue weights;
  private final UnaryOperator<IValue> training;
  private final UnaryOperator<IValue> evaluation;

  ScriptedProgram(Field description, Precision precision, List<Tensor> weights) {
    this.precision = precision;
    Field source = description.get("source");
    functions = ScriptGrammar.functionsIn(source);
    source.require(
        functions.containsAll(List.of("training_refusal", "evaluation_refusal")),
        "lacks the conditions on its inputs");
    training = plan(description.get("training"));
    evaluation = plan(description.get("evaluation"));
    code = torch.compile(source.text());
    for (String function : functions) {
      ScriptCodes.check(code.get_function(new QualifiedName(function)), source);
    }
    this.weights = list(weights);
  }

  @Override
  public Outputs run(boolean isTraining, Inputs inputs, Detail detail) {
    if (inputs.names() != null) {
      throw new IllegalArgumentException(
          "A model of version 1 has no names for its inputs. Give them in order, or export it again.");
    }
    Precision open = Precision.ofTheOpenRegion(DeviceType.CPU);
    if (open != precision) {
      throw Calls.wrongPrecision(precision, open);
    }
    IValue slots = list(inputs.tensors());
    BytePointer condition =
        call(isTraining ? "training_refusal" : "evaluation_refusal", slots).toStringRef();
    if (condition != null) { // as the binding gives an empty string
      throw inputs.unfit(condition.getString());
    }
    TensorVector results = (isTraining ? training : evaluation).apply(slots).toTensorVector();
    if (results.empty()) {
      throw new IllegalArgumentException("This model returns no tensor. Export it again.");
    }
    return new Outputs(
        LongStream.range(0, results.size()).mapToObj(Long::toString).toList(), results);
  }

  @Override
  public List<Pointer> parts() {
    return List.of(weights, code);
  }

  /** The function takes the slots, and returns what the plan's last part does. */
  private UnaryOperator<IValue> plan(Field field) {
    List<UnaryOperator<IValue>> parts = field.items().stream().map(this::part).toList();
    field.require(!parts.isEmpty(), "must not be empty");
    return slots -> {
      IValue result = null;
      for (UnaryOperator<IValue> part : parts) {
        result = part.apply(slots);
      }
      return result;
    };
  }

  private UnaryOperator<IValue> part(Field part) {
    if (part.has("function")) {
      String name = part.get("function").text();
      part.require(functions.contains(name) && !name.endsWith("refusal"), "names no function");
      return slots -> call(name, slots);
    }
    UnaryOperator<IValue> body = plan(part.get("body"));
    if (part.has("autocast")) {
      return inRegion(part.get("autocast"), body);
    }
    boolean gradients = part.get("gradients").truth();
    return slots -> {
      try (AutoGradMode mode = new AutoGradMode(gradients)) {
        return body.apply(slots);
      }
    };
  }

  private static UnaryOperator<IValue> inRegion(Field flags, UnaryOperator<IValue> body) {
    DeviceType device = flags.get("device").oneOf(Literals.DEVICES_WITH_AUTOCAST);
    ScalarType dtype = flags.get("dtype").isNull() ? null : dtype(flags.get("dtype"));
    boolean enabled = flags.get("enabled").truth();
    Boolean cache = flags.get("cache").isNull() ? null : flags.get("cache").truth();
    return slots -> {
      try (Autocast region = Autocast.open(device, dtype, enabled, cache)) {
        return body.apply(slots);
      }
    };
  }

  private static ScalarType dtype(Field code) {
    return Literals.DTYPES.values().stream()
        .filter(dtype -> dtype.value == code.integer())
        .findFirst()
        .orElseThrow(() -> code.invalid("is no dtype"));
  }

  /** Runs it as it is written, since TorchScript's optimiser would change the bits. */
  private IValue call(String function, IValue slots) {
    try (GraphOptimizerEnabledGuard asWritten = new GraphOptimizerEnabledGuard(false)) {
      IValueVector stack = new IValueVector(weights, slots);
      code.get_function(new QualifiedName(function)).run(stack);
      return stack.get(0);
    } catch (RuntimeException e) {
      throw new IllegalArgumentException("The model failed. " + Libtorch.reasonOf(e), e);
    }
  }

  private static IValue list(List<Tensor> tensors) {
    TensorVector vector = new TensorVector(tensors.toArray(Tensor[]::new));
    // A List<Tensor> is a GenericList in all but name, and only that makes an IValue.
    return new IValue(new GenericList((Pointer) new TensorList(vector)));
  }
}
