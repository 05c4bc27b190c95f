package ampparity.training;

import ampparity.training.SafetensorsReader.Entry;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.HashSet;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.Tensor;

/**
 * This is a model's tensors as Python names them, and how the names in a file are matched with
 * those.
 */
final class Weights {
  private static final List<String> WRAPPERS = List.of("module.", "_orig_mod.");
  private static final String LORA_ADVICE =
      "In Python, put it on its base model with peft's PeftModel.from_pretrained, and write that"
          + " whole model with python_ref.checkpoint.save_weights.";
  private static final String NAMES_ADVICE =
      "If it is from Hugging Face, it may have older names, which from_pretrained changes as it"
          + " loads. Load it that way in Python, and write it anew with"
          + " python_ref.checkpoint.save_weights.";

  private Weights() {}

  /** Gives Python's state dict, borrowed from the current scope. */
  static Map<String, Tensor> of(Module model) {
    Map<String, Tensor> weights = NamedTensors.of(model.named_parameters());
    weights.putAll(NamedTensors.of(model.named_buffers()));
    weights.keySet().removeAll(unsavedBuffersOf(model));
    return weights;
  }

  static Map<String, Tensor> buffersOf(Module model) {
    Set<Long> parameters = parametersOf(model);
    Map<String, Tensor> buffers = of(model);
    buffers.values().removeIf(tensor -> parameters.contains(NamedTensors.identity(tensor)));
    return buffers;
  }

  /** They go by each parameter's identity. A tied one has several, and a wrapper changes none. */
  static Map<Long, List<String>> namesOfParameters(Module model) {
    Map<String, Tensor> parameters = of(model);
    parameters.keySet().removeAll(buffersOf(model).keySet());
    Map<Long, List<String>> names = new HashMap<>();
    unwrapped(parameters)
        .forEach(
            (name, tensor) ->
                names
                    .computeIfAbsent(NamedTensors.identity(tensor), unused -> new ArrayList<>())
                    .add(name));
    return names;
  }

  /** Weights alone may go to another dtype, but a run in another dtype is another run. */
  static void plan(Plan plan, Module model, boolean isResumed) {
    Map<String, Entry> stored = plan.under(plan.isCheckpoint ? "model." : "");
    Map<String, Tensor> own = of(model);
    boolean areAlike = stored.keySet().equals(own.keySet());
    Map<String, Entry> entries = areAlike ? stored : unwrapped(stored);
    Map<String, Tensor> weights = areAlike ? own : unwrapped(own);
    // Most writers store a tied weight only once.
    Set<Long> served = new HashSet<>();
    weights.keySet().stream()
        .filter(entries::containsKey)
        .forEach(name -> served.add(NamedTensors.identity(weights.get(name))));
    Set<Long> parameters = isResumed ? parametersOf(model) : Set.of();
    weights.forEach(
        (name, tensor) -> {
          if (entries.containsKey(name) && parameters.contains(NamedTensors.identity(tensor))) {
            StoredType saved = entries.get(name).type();
            if (saved != StoredType.of(tensor)) {
              plan.note(
                  "of another dtype", name + " was " + saved + ", not " + StoredType.of(tensor));
            }
          }
          if (entries.containsKey(name) || !served.contains(NamedTensors.identity(tensor))) {
            plan.fill(tensor, entries, "", name);
          }
        });
    // Older versions of a model may have saved what it now computes.
    String wrappers = wrappersOf(own.keySet());
    entries.keySet().removeIf(name -> unsavedBuffersOf(model).contains(wrappers + name));
    plan.rejectRest(entries, "");
    if (!entries.isEmpty() && !plan.isCheckpoint) {
      boolean isAdapter = entries.keySet().stream().anyMatch(name -> name.contains(".lora_"));
      plan.advise(isAdapter ? "It holds a LoRA adapter. " + LORA_ADVICE : NAMES_ADVICE);
    }
  }

  static void requireNoAdapter(Path folder) throws CheckpointException {
    if (Files.exists(folder.resolve("adapter_config.json"))) {
      throw new CheckpointException(
          folder, "holds a LoRA adapter, and not the whole model. " + LORA_ADVICE);
    }
  }

  private static Set<Long> parametersOf(Module model) {
    Set<Long> parameters = new HashSet<>();
    NamedTensors.distinct(model.named_parameters(), parameters);
    return parameters;
  }

  private static Set<String> unsavedBuffersOf(Module model) {
    return model instanceof ExportedModel exported ? exported.unsavedBuffers : Set.of();
  }

  private static <T> Map<String, T> unwrapped(Map<String, T> named) {
    int length = wrappersOf(named.keySet()).length();
    Map<String, T> inner = new LinkedHashMap<>();
    named.forEach((name, item) -> inner.put(name.substring(length), item));
    return inner;
  }

  /** Gives the prefix that Python's data-parallel and compiled models put before every key. */
  private static String wrappersOf(Set<String> names) {
    StringBuilder prefix = new StringBuilder();
    for (boolean isWrapped = !names.isEmpty(); isWrapped; ) {
      int length = prefix.length();
      WRAPPERS.stream()
          .filter(wrapper -> names.stream().allMatch(name -> name.startsWith(wrapper, length)))
          .forEach(prefix::append);
      isWrapped = prefix.length() > length;
    }
    return prefix.toString();
  }
}
