package ampparity.training;

import ampparity.amp.GradScaler;
import ampparity.training.SafetensorsReader.Entry;
import java.io.IOException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeMap;
import java.util.TreeSet;
import org.bytedeco.pytorch.Generator;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch.ScalarType;

/** A load in two phases: the plan, which only reads and finds problems, and then the changes. */
final class Restoration {
  private static final List<String> WRAPPERS = List.of("module.", "_orig_mod.");
  private static final int MOST_NAMED = 12;

  private interface Change {
    void make() throws IOException;
  }

  private final Path file;
  private final Shards reader;
  private final Map<String, Entry> stored;
  private final boolean isCheckpoint;
  private final Map<String, List<String>> problems = new TreeMap<>();
  private final List<Change> changes = new ArrayList<>();

  /** Where the file has tensors of this rank's own, they take the place of rank 0's. */
  Restoration(Path file, Shards reader, int rank) throws CheckpointException {
    this.file = file;
    this.reader = reader;
    stored = new TreeMap<>(reader.entries());
    stored.putAll(stripped(reader.entries(), "rank." + rank + "."));
    isCheckpoint = Checkpoint.FORMAT.equals(reader.metadata().get("format"));
    String version = reader.metadata().get("version");
    if (isCheckpoint && !Checkpoint.VERSION.equals(version)) {
      throw new CheckpointException(file, "has version " + version + ". Upgrade this library.");
    }
  }

  Checkpoint.Progress ofProgress(Map<String, String> expected) throws IOException {
    if (!isCheckpoint
        || reader.entries().keySet().stream().allMatch(key -> key.startsWith("model."))) {
      throw new CheckpointException(
          file,
          "holds only weights, so no run can resume from it. Load it as weights (--weights).");
    }
    Map<String, String> labels = new TreeMap<>();
    reader
        .metadata()
        .forEach(
            (key, value) -> {
              if (key.startsWith(Checkpoint.LABEL)) {
                labels.put(key.substring(Checkpoint.LABEL.length()), value);
              }
            });
    new TreeMap<>(expected)
        .forEach(
            (key, value) -> {
              if (!labels.getOrDefault(key, value).equals(value)) {
                note("other settings", key + " is " + labels.get(key) + ", not " + value);
              }
            });
    Map<String, Entry> entries = under("progress.");
    return new Checkpoint.Progress(
        count(entries, "progress.", "step"), count(entries, "progress.", "position"), labels);
  }

  void ofWeights(Map<String, Tensor> weights) {
    Map<String, Entry> entries = unwrapped(under(isCheckpoint ? "model." : ""), weights.keySet());
    // Most writers store a tied weight only once.
    Set<Long> served = new HashSet<>();
    weights.keySet().stream()
        .filter(entries::containsKey)
        .forEach(name -> served.add(NamedTensors.identity(weights.get(name))));
    weights.forEach(
        (name, tensor) -> {
          if (entries.containsKey(name) || !served.contains(NamedTensors.identity(tensor))) {
            Entry entry = take(entries, "", name, tensor.shape());
            changes.add(() -> reader.readInto(tensor, entry));
          }
        });
    rejectRest(entries, "");
  }

  void ofOptimizers(List<ExactOptimizer<?>> optimizers) throws IOException {
    Map<String, Entry> entries = under("optimizer.");
    for (int i = 0; i < optimizers.size(); i++) {
      ofOptimizer(entries, i + ".", optimizers.get(i));
    }
    rejectRest(entries, "optimizer.");
  }

  void ofScaler(GradScaler scaler) throws IOException {
    Map<String, Entry> entries = under("scaler.");
    if (!scaler.isEnabled()) {
      return;
    }
    if (entries.isEmpty()) {
      note("missing", "the scaler, which was disabled or left out when this was saved");
      return;
    }
    double scale = number(entries, "scaler.", "scale");
    double growth = number(entries, "scaler.", "growth_factor");
    double backoff = number(entries, "scaler.", "backoff_factor");
    double interval = number(entries, "scaler.", "growth_interval");
    double tracker = number(entries, "scaler.", "_growth_tracker");
    boolean scaleFits = !Double.isFinite(scale) || Math.abs(scale) <= Float.MAX_VALUE;
    if (!scaleFits || (int) interval != interval || (int) tracker != tracker) {
      note("out of range", "the scaler's scale, interval or tracker");
    }
    Map<String, Entry> counts = under("skips.");
    GradScaler.Skips skips =
        new GradScaler.Skips(
            count(counts, "skips.", "total"), count(counts, "skips.", "consecutive"));
    changes.add(
        () ->
            scaler.load(
                new GradScaler.State(scale, growth, backoff, (int) interval, (int) tracker)));
    changes.add(() -> scaler.loadSkips(skips));
  }

  void ofGenerators(Map<String, Generator> generators) throws IOException {
    for (Map.Entry<String, Generator> named : generators.entrySet()) {
      Entry entry = stored.get(named.getKey());
      if (entry != null) {
        try {
          Tensor state = reader.read(entry);
          named.getValue().clone().set_state(state); // a trial, on a copy
          changes.add(() -> named.getValue().set_state(state));
        } catch (RuntimeException invalid) {
          note("misshapen", named.getKey());
        }
      }
    }
  }

  void carryOut() throws IOException {
    if (!problems.isEmpty()) {
      StringBuilder message =
          new StringBuilder(
              "does not fit this run, and nothing was loaded. Use the model and settings that saved it.");
      problems.forEach(
          (kind, all) -> {
            message
                .append("\n  " + kind + ": ")
                .append(String.join("; ", all.stream().limit(MOST_NAMED).toList()));
            message.append(
                all.size() > MOST_NAMED ? " and " + (all.size() - MOST_NAMED) + " more" : "");
          });
      throw new CheckpointException(file, message.toString());
    }
    for (Change change : changes) {
      change.make();
    }
  }

  private <O> void ofOptimizer(
      Map<String, Entry> entries, String prefix, ExactOptimizer<O> optimizer) throws IOException {
    int index = 0;
    for (int i = 0; i < optimizer.groups().size(); i++) {
      ExactOptimizer.Group<O> group = optimizer.groups().get(i);
      double rate = number(entries, "optimizer.", prefix + "group." + i + ".lr");
      changes.add(() -> group.learningRate = rate);
      for (Slot slot : group.slots) {
        ofSlot(
            entries, prefix + "state." + index++ + ".", slot, optimizer.stateNames(group.options));
      }
    }
  }

  /** A parameter that was never stepped has no state; any other has all of it. */
  private void ofSlot(Map<String, Entry> entries, String prefix, Slot slot, Set<String> names) {
    changes.add(slot::clear);
    if (names.stream().noneMatch(name -> entries.containsKey(prefix + name))) {
      return;
    }
    for (String name : new TreeSet<>(names)) {
      boolean isCount = name.equals(Slot.STEP);
      Entry entry =
          take(
              entries, "optimizer.", prefix + name, isCount ? new long[0] : slot.parameter.shape());
      changes.add(() -> reader.readInto(isCount ? slot.steps(false) : slot.get(name), entry));
    }
  }

  private Map<String, Entry> under(String prefix) {
    return stripped(stored, prefix);
  }

  private static Map<String, Entry> stripped(Map<String, Entry> entries, String prefix) {
    Map<String, Entry> found = new TreeMap<>();
    entries.forEach(
        (key, entry) -> {
          if (key.startsWith(prefix)) {
            found.put(key.substring(prefix.length()), entry);
          }
        });
    return found;
  }

  /** Without the prefixes that Python's data-parallel and compiled models put before every key. */
  private static Map<String, Entry> unwrapped(Map<String, Entry> entries, Set<String> wanted) {
    for (int depth = 0; depth < 4 && !entries.keySet().equals(wanted); depth++) {
      for (String wrapper : WRAPPERS) {
        Map<String, Entry> inner = stripped(entries, wrapper);
        entries =
            inner.size() == entries.size() && !entries.keySet().equals(wanted) ? inner : entries;
      }
    }
    return entries;
  }

  /** Null if there is a problem with it. */
  private Entry take(Map<String, Entry> entries, String prefix, String name, long[] shape) {
    Entry entry = entries.remove(name);
    if (entry == null) {
      note("missing", prefix + name);
    } else if (!Arrays.equals(entry.sizes(), shape)) {
      note("misshapen", prefix + name + " is " + entry.shape() + ", not " + Arrays.toString(shape));
      return null;
    }
    return entry;
  }

  private double number(Map<String, Entry> entries, String prefix, String name) throws IOException {
    Entry entry = take(entries, prefix, name, new long[0]);
    return entry == null ? 0 : reader.read(entry).to(ScalarType.Double).item_double();
  }

  /** 0 if it is not there, as in a converted file. */
  private long count(Map<String, Entry> entries, String prefix, String name) throws IOException {
    double count = entries.containsKey(name) ? number(entries, prefix, name) : 0;
    if (!(count >= 0)) {
      note("out of range", prefix + name);
    }
    return (long) count;
  }

  private void rejectRest(Map<String, Entry> entries, String prefix) {
    entries.keySet().forEach(name -> note("unexpected", prefix + name));
  }

  private void note(String kind, String problem) {
    problems.computeIfAbsent(kind, unused -> new ArrayList<>()).add(problem);
  }
}
