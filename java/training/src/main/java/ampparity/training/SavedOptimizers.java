package ampparity.training;

import ampparity.training.PythonOptions.Difference;
import ampparity.training.SafetensorsReader.Entry;
import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Set;
import java.util.TreeSet;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch.ScalarType;

/** Saves optimizers, and restores them with their options or says how they differ. */
final class SavedOptimizers {
  private static final String PREFIX = "optimizer.";

  private final List<ExactOptimizer<?>> optimizers;
  private final Map<Long, List<String>> names;

  /** A scope is open. */
  SavedOptimizers(List<ExactOptimizer<?>> optimizers, Module model) {
    this.optimizers = optimizers;
    names = Weights.namesOfParameters(model);
  }

  List<Run.Optimizer> described() {
    return optimizers.stream().map(optimizer -> described(optimizer)).toList();
  }

  /** A parameter outside the model, such as one of a loss, is saved with its optimizer. */
  void addTo(Map<String, Tensor> tensors) {
    for (int index = 0; index < optimizers.size(); index++) {
      ExactOptimizer<?> optimizer = optimizers.get(index);
      String prefix = PREFIX + index + ".";
      for (int group = 0; group < optimizer.groups().size(); group++) {
        tensors.put(
            prefix + "group." + group + ".lr", Checkpoint.real(optimizer.getLearningRate(group)));
      }
      List<Slot> slots = optimizer.slots();
      for (int position = 0; position < slots.size(); position++) {
        Slot slot = slots.get(position);
        String state = prefix + "state." + position + ".";
        slot.state().forEach((name, tensor) -> tensors.putAll(partsOf(state + name, tensor)));
        if (nameOf(slot) == null) {
          tensors.put(prefix + "parameter." + position, slot.parameter);
        }
      }
    }
  }

  void plan(Plan plan) throws IOException {
    Map<String, Entry> entries = plan.under(PREFIX);
    for (int index = 0; index < optimizers.size(); index++) {
      String prefix = index + ".";
      try {
        plan(plan, entries, prefix, optimizers.get(index), plan.run.optimizer(index));
      } catch (Difference difference) {
        plan.note("other settings", "optimizer " + index + " " + difference.getMessage());
        entries.keySet().removeIf(key -> key.startsWith(prefix));
      }
    }
    plan.rejectRest(entries, PREFIX);
  }

  private <O> void plan(
      Plan plan,
      Map<String, Entry> entries,
      String prefix,
      ExactOptimizer<O> optimizer,
      Run.Optimizer saved)
      throws IOException {
    if (saved.kind() != null && !saved.kind().equals(optimizer.pythonClass())) {
      throw new Difference("was a " + saved.kind() + ", not a " + optimizer.pythonClass());
    }
    int position = 0;
    for (int index = 0; index < optimizer.groups().size(); index++) {
      ExactOptimizer.Group<O> group = optimizer.groups().get(index);
      PythonOptions stored = new PythonOptions(saved.group(index).options());
      // Version 1 has only the rate.
      O options = stored.json.isEmpty() ? group.options : optionsOf(stored, optimizer, group);
      requireTheSameOrder(saved.group(index).parameters(), group.slots, index);
      double rate = plan.number(entries, PREFIX, prefix + "group." + index + ".lr");
      plan.add(
          () -> {
            group.learningRate = rate;
            group.options = options;
            group.carriedOptions = stored.beyond(optimizer.inPython(options));
          });
      for (Slot slot : group.slots) {
        String outside = prefix + "parameter." + position;
        if (entries.containsKey(outside)) {
          plan.fill(slot.parameter, entries, PREFIX, outside);
        }
        String state = prefix + "state." + position++ + ".";
        planState(plan, entries, state, slot, optimizer.stateNames(options));
      }
    }
  }

  private <O> Run.Optimizer described(ExactOptimizer<O> optimizer) {
    List<Run.Group> groups = new ArrayList<>();
    for (ExactOptimizer.Group<O> group : optimizer.groups()) {
      PythonOptions options = optimizer.inPython(group.options).with(group.carriedOptions);
      groups.add(new Run.Group(group.slots.stream().map(this::nameOf).toList(), options.json));
    }
    return new Run.Optimizer(optimizer.pythonClass(), groups);
  }

  private static <O> O optionsOf(
      PythonOptions stored, ExactOptimizer<O> optimizer, ExactOptimizer.Group<O> group) {
    stored.requireWhatJavaHas();
    stored.requireFlag("fused", optimizer.isFused());
    if (stored.isOn("foreach") && !group.slots.stream().allMatch(SavedOptimizers::isWideOnCpu)) {
      throw new Difference("had foreach=True, which Java equals only in 32 or 64 bits on the CPU");
    }
    try {
      return optimizer.fromPython(stored, group.options);
    } catch (IllegalArgumentException e) {
      throw new Difference("had an option out of range (" + e.getMessage() + ")");
    }
  }

  private static boolean isWideOnCpu(Slot slot) {
    ScalarType dtype = slot.parameter.scalar_type().intern();
    return slot.parameter.is_cpu() && (dtype == ScalarType.Float || dtype == ScalarType.Double);
  }

  private void requireTheSameOrder(List<String> saved, List<Slot> slots, int group) {
    if (saved == null) {
      return;
    }
    if (saved.size() != slots.size()) {
      throw new Difference(
          "had " + saved.size() + " parameters in group " + group + ", not " + slots.size());
    }
    for (int i = 0; i < slots.size(); i++) {
      List<String> present = namesOf(slots.get(i));
      if (saved.get(i) == null ? !present.isEmpty() : !present.contains(saved.get(i))) {
        throw new Difference(
            "had its parameters in another order: %s where this one has %s"
                .formatted(inWords(saved.get(i)), inWords(nameOf(slots.get(i)))));
      }
    }
  }

  /** A parameter that was never stepped has no state; any other has all of it. */
  private static void planState(
      Plan plan, Map<String, Entry> entries, String prefix, Slot slot, Set<String> stateNames)
      throws IOException {
    plan.add(slot::clear);
    for (String name : stateNames) {
      SparseState.plan(plan, entries, prefix, slot, name);
    }
    if (stateNames.stream().noneMatch(name -> entries.containsKey(prefix + name))) {
      return;
    }
    for (String name : new TreeSet<>(stateNames)) {
      boolean isCount = name.equals(Slot.STEP);
      long[] shape = isCount ? new long[0] : slot.parameter.shape();
      Entry entry = plan.take(entries, PREFIX, prefix + name, shape);
      plan.add(() -> plan.reader.readInto(isCount ? slot.steps(false) : slot.get(name), entry));
    }
  }

  private static Map<String, Tensor> partsOf(String key, Tensor state) {
    return state.is_sparse() ? SparseState.partsOf(key, state) : Map.of(key, state);
  }

  private List<String> namesOf(Slot slot) {
    return names.getOrDefault(NamedTensors.identity(slot.parameter), List.of());
  }

  /** Gives null for a parameter outside the model. */
  private String nameOf(Slot slot) {
    return namesOf(slot).stream().findFirst().orElse(null);
  }

  private static String inWords(String name) {
    return Objects.requireNonNullElse(name, "a parameter outside the model");
  }
}
