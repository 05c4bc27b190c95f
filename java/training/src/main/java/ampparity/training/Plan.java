package ampparity.training;

import ampparity.training.SafetensorsReader.Entry;
import java.io.IOException;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch.ScalarType;

/**
 * This is a load in two phases: the plan, which only reads and finds problems, and then the
 * changes.
 */
final class Plan {
  private static final int MOST_NAMED = 12;

  interface Change {
    void make() throws IOException;
  }

  final Path file;
  final Shards reader;
  final boolean isCheckpoint;

  /** It is null for a file of weights. */
  final Run run;

  private final Map<String, Entry> stored;
  private final Map<String, List<String>> problems = new TreeMap<>();
  private final List<Change> changes = new ArrayList<>();
  private String advice = "Use the model and settings that saved it.";

  /** Where the file has tensors of this rank's own, they take the place of rank 0's. */
  Plan(Path file, Shards reader, int rank) throws CheckpointException {
    this.file = file;
    this.reader = reader;
    stored = new TreeMap<>(reader.entries());
    stored.putAll(stripped(reader.entries(), "rank." + rank + "."));
    isCheckpoint = FileKind.CHECKPOINT.format.equals(reader.metadata().get("format"));
    run = isCheckpoint ? Run.of(file, reader.metadata(), reader.entries().keySet()) : null;
  }

  void note(String kind, String problem) {
    problems.computeIfAbsent(kind, unused -> new ArrayList<>()).add(problem);
  }

  void advise(String more) {
    advice += " " + more;
  }

  void add(Change change) {
    changes.add(change);
  }

  void carryOut() throws IOException {
    if (!problems.isEmpty()) {
      StringBuilder message =
          new StringBuilder("does not fit this run, and nothing was loaded. " + advice);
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

  Map<String, Entry> under(String prefix) {
    return stripped(stored, prefix);
  }

  /** Takes it out of the entries, so that those that are left can be called unexpected. */
  void fill(Tensor target, Map<String, Entry> entries, String prefix, String name) {
    Entry entry = take(entries, prefix, name, target.shape());
    add(() -> reader.readInto(target, entry));
  }

  /** Gives null if there is a problem with it. */
  Entry take(Map<String, Entry> entries, String prefix, String name, long[] shape) {
    Entry entry = entries.remove(name);
    if (entry == null) {
      note("missing", prefix + name);
    } else if (!Arrays.equals(entry.sizes(), shape)) {
      note("misshapen", prefix + name + " is " + entry.shape() + ", not " + Arrays.toString(shape));
      return null;
    }
    return entry;
  }

  double number(Map<String, Entry> entries, String prefix, String name) throws IOException {
    Entry entry = take(entries, prefix, name, new long[0]);
    return entry == null ? 0 : reader.read(entry).to(ScalarType.Double).item_double();
  }

  /** A count that is not there, as in a converted file, is 0. */
  long count(String key) throws IOException {
    double count = stored.containsKey(key) ? number(under(""), "", key) : 0;
    if (!(count >= 0 && Double.isFinite(count))) {
      note("out of range", key);
      return 0;
    }
    return (long) count;
  }

  void rejectRest(Map<String, Entry> entries, String prefix) {
    entries.keySet().forEach(name -> note("unexpected", prefix + name));
  }

  static <T> Map<String, T> stripped(Map<String, T> named, String prefix) {
    Map<String, T> found = new TreeMap<>();
    named.forEach(
        (key, item) -> {
          if (key.startsWith(prefix)) {
            found.put(key.substring(prefix.length()), item);
          }
        });
    return found;
  }
}
