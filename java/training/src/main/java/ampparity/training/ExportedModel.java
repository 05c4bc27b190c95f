package ampparity.training;

import com.google.gson.JsonElement;
import java.io.IOException;
import java.lang.ref.Reference;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.stream.Stream;
import org.bytedeco.javacpp.Pointer;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.StringTensorDict;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;

/**
 * This is a Python model, as {@code amp-parity export} wrote it. Its parameters and buffers have
 * Python's names, and {@code train} and {@code eval} choose between its graphs.
 *
 * <pre>{@code
 * try (ExportedModel model = ExportedModel.load(file)) {
 *   Tensor loss;
 *   try (Autocast region = model.precision().autocast(DeviceType.CPU)) {
 *     loss = model.forward(Map.of("input_ids", tokens, "labels", labels));
 *   }
 * }
 * }</pre>
 *
 * <p>The file is data: it can call only a fixed list of libtorch's operators, none of which touches
 * files. A model outlives any {@code PointerScope}, until it is closed. Several threads may predict
 * with it at once.
 */
public final class ExportedModel extends Module {
  /** This is how one version of the file is run. */
  interface Program {
    /** The outputs join the current scope. The detail is null unless the call is recorded. */
    Outputs run(boolean isTraining, Inputs inputs, Detail detail);

    /** Returns what it holds in native memory. */
    List<Pointer> parts();
  }

  final Set<String> unsavedBuffers;

  private final JsonElement pretrained;

  /** A Recorder sets this for the time of one step. */
  volatile Detail detail;

  private final Precision precision;
  private final String libtorch;
  private final PythonsSettings settings;
  private final ModelWeights weights;
  private final Program program;
  private boolean acceptsLibtorch;

  private ExportedModel(Field description, boolean isScripted, SafetensorsReader reader)
      throws IOException {
    precision = description.get("precision").oneOf(Literals.PRECISIONS);
    libtorch = description.get("libtorch").text();
    acceptsLibtorch = Libtorch.version().equals(libtorch);
    pretrained = description.get("pretrained").json();
    settings = new PythonsSettings(description.get("settings"));
    weights = new ModelWeights(this, description.get("weights"), reader);
    unsavedBuffers = weights.unsavedBuffers;
    program =
        isScripted
            ? new ScriptedProgram(description, precision, weights.tensors())
            : new Calls(description, precision, weights.tensors());
  }

  /**
   * Loads it in training mode, on the CPU. A file that was exported with another version of
   * libtorch loads too, but runs only after {@link #acceptOtherLibtorch}.
   */
  public static ExportedModel load(Path file) throws IOException {
    Libtorch.preferHugePages();
    try (PointerScope scope = new PointerScope();
        SafetensorsReader reader = SafetensorsReader.open(file)) {
      Map<String, String> metadata = reader.metadata();
      if (!FileKind.MODEL.format.equals(metadata.get("format"))
          || !metadata.containsKey(Checksum.KEY)) {
        throw new CheckpointException(file, "is no exported model. Write one: amp-parity export");
      }
      String version = metadata.getOrDefault("version", "none");
      if (!version.equals("1") && !version.equals("2")) {
        throw new CheckpointException(file, "has version " + version + ". Upgrade this library.");
      }
      ExportedModel model;
      try {
        Field description = Field.parse(metadata.getOrDefault("model", ""));
        model = new ExportedModel(description, version.equals("1"), reader);
      } catch (RuntimeException e) {
        String reason = Libtorch.reasonOf(e).lines().findFirst().orElse("");
        CheckpointException refusal =
            new CheckpointException(
                file,
                "cannot run here (%s). Export it again, with the binding's version of torch."
                    .formatted(reason));
        refusal.initCause(e);
        throw refusal;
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

  /**
   * Gives libtorch the settings that Python had at the export, such as its default dtype. They hold
   * for the whole process. Returns this model.
   */
  public ExportedModel usePythonsSettings() {
    settings.apply();
    return this;
  }

  /** Returns the one that it was exported for, and must be trained in. */
  public Precision precision() {
    return precision;
  }

  /** Returns the first of {@link #outputs(Tensor...)}, which is usually the loss. */
  public Tensor forward(Tensor... inputs) {
    return first(outputs(inputs));
  }

  /** Returns the first of {@link #outputs(Map)}, which is the loss if there is one. */
  public Tensor forward(Map<String, Tensor> inputs) {
    return first(List.copyOf(outputs(inputs).values()));
  }

  /**
   * Returns all tensors that Python's {@code model(*inputs)} returns. They join the current scope.
   *
   * @throws IllegalStateException if it was not exported for the open region, or the model or
   *     libtorch is not as it was at the export
   * @throws IllegalArgumentException if the graph is not right for inputs like these
   */
  public List<Tensor> outputs(Tensor... inputs) {
    return List.copyOf(run(Inputs.of(inputs)).values());
  }

  /**
   * Returns all tensors that Python's {@code model(**inputs)} returns, by their names and in their
   * order. They join the current scope. It throws as {@link #outputs(Tensor...)} does.
   */
  public Map<String, Tensor> outputs(Map<String, Tensor> inputs) {
    return run(Inputs.of(inputs));
  }

  /**
   * Writes the folder that Hugging Face's {@code save_pretrained} would, for {@code
   * from_pretrained} or PEFT to load. The tensors of a module around that model go into {@code
   * wrapper.safetensors}. Each file is replaced atomically.
   *
   * @throws CheckpointException if the folder would load as another model, if it holds a model that
   *     we did not save, or if a good save would be spoilt with inf or NaN. Nothing is written
   *     then.
   */
  public void savePretrained(Path folder) throws IOException {
    requireOpen();
    Pretrained.save(folder, this, pretrained);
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
      Stream.concat(weights.names(), buffers.keySet().stream())
          .distinct()
          .filter(buffers::containsKey)
          .forEach(name -> ordered.insert(ModelWeights.utf8(name), buffers.get(name)));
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

  boolean isOfVersion1() {
    return program instanceof ScriptedProgram;
  }

  private List<Pointer> parts() {
    List<Pointer> parts = new ArrayList<>(program.parts());
    parts.addAll(weights.parts());
    return parts;
  }

  private Map<String, Tensor> run(Inputs inputs) {
    requireOpen();
    Outputs outputs;
    try (PointerScope scope = new PointerScope()) {
      boolean isTraining = is_training();
      requireLibtorch();
      settings.require();
      weights.requireAsExported(isTraining);
      Detail open = detail;
      outputs = program.run(isTraining, inputs, open != null && open.startsCall() ? open : null);
      outputs.tensors().retainReference();
    } finally {
      Reference.reachabilityFence(inputs);
      Reference.reachabilityFence(this);
    }
    return outputs.handOver();
  }

  private static Tensor first(List<Tensor> outputs) {
    outputs.stream().skip(1).forEach(Tensor::close);
    return outputs.get(0);
  }

  private void requireOpen() {
    if (isNull()) {
      throw new IllegalStateException("This model is closed. Close it after its last use.");
    }
  }

  private void requireLibtorch() {
    if (!acceptsLibtorch) {
      throw new IllegalStateException(
          ("This model was exported with torch %s, and libtorch %s runs here, so this would be"
                  + " another run than Python's. Export it with torch %2$s, or choose the binding"
                  + " in Maven: it is 2.13 with -Dtorch=2.13, and 2.10 without. If you do not need"
                  + " Python's bits, call model.acceptOtherLibtorch().")
              .formatted(libtorch, Libtorch.version()));
    }
  }
}
