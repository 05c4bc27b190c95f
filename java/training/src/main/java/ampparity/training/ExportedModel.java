package ampparity.training;

import ampparity.amp.Autocast;
import com.google.gson.Gson;
import java.io.IOException;
import java.lang.ref.Reference;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.HashSet;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Set;
import java.util.stream.Collectors;
import java.util.stream.Stream;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.AutoGradMode;
import org.bytedeco.pytorch.CompilationUnit;
import org.bytedeco.pytorch.IValue;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.QualifiedName;
import org.bytedeco.pytorch.StringTensorDict;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.DeviceType;
import org.bytedeco.pytorch.global.torch.ScalarType;

/**
 * This is a Python model, as {@code amp-parity export} wrote it. Its parameters and buffers have
 * Python's names, and {@code train} and {@code eval} choose between its two graphs.
 *
 * <pre>{@code
 * try (ExportedModel model = ExportedModel.load(file)) {
 *   Tensor loss;
 *   try (Autocast region = model.precision().autocast(DeviceType.CPU)) {
 *     loss = model.forward(tokens, labels);
 *   }
 * }
 * }</pre>
 *
 * <p>The file holds code that runs, so load only files that you trust. A model outlives any {@code
 * PointerScope}, until it is closed.
 */
public final class ExportedModel extends Module {
  private static final String VERSION = "1";

  private record Weight(String name, String role, List<String> aliases, List<Long> strides) {}

  private record Region(String device, Byte dtype, boolean enabled, Boolean cache) {}

  /** This is a function to call, or a body to follow in a region or with gradients switched. */
  private record Part(String function, Region autocast, Boolean gradients, List<Part> body) {}

  private record Description(
      String precision,
      String libtorch,
      List<Weight> weights,
      String source,
      List<Part> training,
      List<Part> evaluation) {}

  final Set<String> unsavedBuffers = new HashSet<>();
  // libtorch calls back into these, so they must live for as long as the model does.
  private final Map<String, Module> submodules = new HashMap<>();
  private final Description description;
  private final CompilationUnit code;
  private final IValue weights;
  private boolean acceptsLibtorch;

  private ExportedModel(Description description, SafetensorsReader reader) throws IOException {
    this.description = description;
    code = torch.compile(description.source());
    TensorVector tensors = new TensorVector();
    for (Weight weight : description.weights()) {
      tensors.push_back(register(weight, reader.read(reader.entries().get(weight.name()))));
    }
    // Only now, since a further name must not move its submodule ahead of others.
    for (int i = 0; i < tensors.size(); i++) {
      registerAliases(description.weights().get(i), tensors.get(i));
    }
    weights = Script.list(tensors);
    acceptsLibtorch = Libtorch.version().equals(description.libtorch());
  }

  /**
   * Loads it in training mode, on the CPU. A file that was exported with another version of
   * libtorch loads too, but runs only after {@link #acceptOtherLibtorch}.
   */
  public static ExportedModel load(Path file) throws IOException {
    try (PointerScope scope = new PointerScope();
        SafetensorsReader reader = SafetensorsReader.open(file)) {
      Map<String, String> metadata = reader.metadata();
      if (!FileKind.MODEL.format.equals(metadata.get("format"))
          || !metadata.containsKey(Checksum.KEY)) {
        throw new CheckpointException(file, "is no exported model. Write one: amp-parity export");
      }
      if (!VERSION.equals(metadata.get("version"))) {
        throw new CheckpointException(
            file, "has version " + metadata.get("version") + ". Upgrade this library.");
      }
      ExportedModel model;
      try {
        model =
            new ExportedModel(
                new Gson().fromJson(metadata.get("model"), Description.class), reader);
      } catch (RuntimeException e) {
        String reason = String.valueOf(e.getMessage()).strip().lines().findFirst().orElse("");
        throw new CheckpointException(
            file,
            "cannot run here (" + reason + "). Export it with the binding's version of torch.");
      }
      model.parts().forEach(Pointer::retainReference);
      return model.retainReference();
    }
  }

  /**
   * Lets the model run on another version of libtorch than it was exported with. Its graph was
   * never tried on that one, and need not give Python's bits there. Returns this model.
   */
  public ExportedModel acceptOtherLibtorch() {
    acceptsLibtorch = true;
    return this;
  }

  /** Returns the one that it was exported for, and must be run in. */
  public Precision precision() {
    return Precision.valueOf(description.precision().toUpperCase(Locale.ROOT));
  }

  /** Returns the first of {@link #outputs}, which is usually the loss. */
  public Tensor forward(Tensor... inputs) {
    List<Tensor> outputs = outputs(inputs);
    outputs.stream().skip(1).forEach(Tensor::close);
    return outputs.get(0);
  }

  /**
   * Returns all tensors that Python's {@code model(*inputs)} returns. They join the current scope.
   *
   * @throws IllegalStateException if the open region is not that of {@link #precision}, or libtorch
   *     is not the one that it was exported with
   * @throws IllegalArgumentException if the graph is not right for inputs like these
   */
  public List<Tensor> outputs(Tensor... inputs) {
    if (isNull()) {
      throw new IllegalStateException("This model is closed. Close it after its last use.");
    }
    requireLibtorch();
    requirePrecision();
    TensorVector results;
    try (PointerScope scope = new PointerScope()) {
      IValue slots = Script.list(new TensorVector(inputs));
      boolean isTraining = is_training();
      requireFit(isTraining ? "training_refusal" : "evaluation_refusal", slots, inputs);
      List<Part> plan = isTraining ? description.training() : description.evaluation();
      results = follow(plan, slots).toTensorVector().retainReference();
    } finally {
      Reference.reachabilityFence(inputs);
    }
    try (results) {
      return Arrays.stream(results.get()).map(Tensor::new).toList();
    }
  }

  @Override
  public TensorVector parameters() {
    return parameters(true);
  }

  /** They are in Python's order, each once. A tensor that is taken from the vector outlives it. */
  @Override
  public TensorVector parameters(boolean recurse) {
    return OwnedTensors.replacing(super.parameters(recurse));
  }

  @Override
  public TensorVector buffers() {
    return buffers(true);
  }

  /** They are in Python's order, each once. A tensor that is taken from the vector outlives it. */
  @Override
  public TensorVector buffers(boolean recurse) {
    Map<String, Tensor> buffers = NamedTensors.buffersOf(this);
    try {
      return new OwnedTensors(
          buffers.keySet().stream()
              .filter(name -> recurse || !name.contains("."))
              .map(buffers::get)
              .toList());
    } finally {
      buffers.values().forEach(Tensor::close);
    }
  }

  @Override
  public StringTensorDict named_buffers() {
    return named_buffers(true);
  }

  /** They are in Python's order, and the further names of tied tensors follow. */
  @Override
  public StringTensorDict named_buffers(boolean recurse) {
    StringTensorDict ordered = new StringTensorDict();
    try (PointerScope scope = new PointerScope()) {
      Map<String, Tensor> buffers = NamedTensors.of(super.named_buffers(recurse));
      Stream.concat(description.weights().stream().map(Weight::name), buffers.keySet().stream())
          .distinct()
          .filter(buffers::containsKey)
          .forEach(name -> ordered.insert(utf8(name), buffers.get(name)));
    }
    return ordered;
  }

  /** Frees the weights, but for those that an optimizer still holds. */
  @Override
  public void close() {
    if (!isNull()) {
      super.close();
      parts().forEach(Pointer::close);
    }
  }

  private List<Pointer> parts() {
    List<Pointer> parts = new ArrayList<>(List.of(weights, code));
    parts.addAll(submodules.values());
    return parts;
  }

  private IValue follow(List<Part> plan, IValue slots) {
    IValue result = null;
    for (Part part : plan) {
      if (part.function() != null) {
        result = call(part.function(), slots);
      } else if (part.autocast() != null) {
        try (Autocast region = open(part.autocast())) {
          follow(part.body(), slots);
        }
      } else {
        try (AutoGradMode mode = new AutoGradMode(part.gradients())) {
          follow(part.body(), slots);
        }
      }
    }
    return result;
  }

  private IValue call(String function, IValue slots) {
    return Script.run(code.get_function(new QualifiedName(function)), weights, slots).get(0);
  }

  private static Autocast open(Region region) {
    ScalarType dtype =
        Arrays.stream(ScalarType.values())
            .filter(kind -> Byte.valueOf(kind.value).equals(region.dtype()))
            .findFirst()
            .orElse(null);
    DeviceType device = DeviceType.valueOf(region.device().toUpperCase(Locale.ROOT));
    return Autocast.open(device, dtype, region.enabled(), region.cache());
  }

  private void requireLibtorch() {
    if (!acceptsLibtorch) {
      throw new IllegalStateException(
          ("This model was exported with torch %s, and libtorch %s runs here, so this would be"
                  + " another run than Python's. Export it with torch %2$s, or choose the binding"
                  + " in Maven: it is 2.13 with -Dtorch=2.13, and 2.10 without. If you do not need"
                  + " Python's bits, call model.acceptOtherLibtorch().")
              .formatted(description.libtorch(), Libtorch.version()));
    }
  }

  /** Dtypes that the model read are constants of its graph, so another precision would drift. */
  private void requirePrecision() {
    Precision open = Precision.ofTheOpenRegion(DeviceType.CPU);
    if (open != precision()) {
      throw new IllegalStateException(
          ("This model was exported for %s, and autocast is set to %s. Run it inside"
                  + " model.precision().autocast(DeviceType.CPU), or export it for %2$s.")
              .formatted(precision(), open));
    }
  }

  private void requireFit(String function, IValue slots, Tensor[] inputs) {
    BytePointer condition = call(function, slots).toStringRef();
    if (condition != null) { // as the binding gives an empty string
      String given =
          Arrays.stream(inputs)
              .map(input -> Summary.dtypeOf(input) + Arrays.toString(input.shape()))
              .collect(Collectors.joining(", "));
      throw new IllegalArgumentException(
          "This model's graph is right only if %s. It was given %s. Export it with such a batch."
              .formatted(condition.getString(), given));
    }
  }

  private Tensor register(Weight weight, Tensor stored) {
    Tensor tensor = stored;
    if (weight.strides() != null) { // such as channels_last, for which other kernels run
      long[] strides = weight.strides().stream().mapToLong(Long::longValue).toArray();
      tensor = torch.empty_strided(stored.shape(), strides, stored.options()).copy_(stored);
    }
    switch (weight.role()) {
      case "parameter", "frozen" ->
          ownerOf(weight.name())
              .register_parameter(
                  lastPartOf(weight.name()), tensor, weight.role().equals("parameter"));
      case "buffer", "unsaved" -> registerBuffer(weight, weight.name(), tensor);
      default -> {} // a constant
    }
    return tensor;
  }

  /** A tied weight's further names count as buffers: they are saved, and not trained twice. */
  private void registerAliases(Weight weight, Tensor tensor) {
    weight.aliases().forEach(alias -> registerBuffer(weight, alias, tensor));
  }

  private void registerBuffer(Weight weight, String name, Tensor tensor) {
    ownerOf(name).register_buffer(lastPartOf(name), tensor);
    if (weight.role().equals("unsaved")) {
      unsavedBuffers.add(name);
    }
  }

  private Module ownerOf(String name) {
    if (!name.contains(".")) {
      return this;
    }
    String path = name.substring(0, name.lastIndexOf('.'));
    if (!submodules.containsKey(path)) {
      Module submodule = new Module();
      ownerOf(path).register_module(lastPartOf(path), submodule);
      submodules.put(path, submodule);
    }
    return submodules.get(path);
  }

  private static BytePointer lastPartOf(String name) {
    return utf8(name.substring(name.lastIndexOf('.') + 1));
  }

  private static BytePointer utf8(String text) {
    return new BytePointer(text, StandardCharsets.UTF_8);
  }
}
