package ampparity.training;

import ampparity.amp.GradScaler;
import ampparity.training.SafetensorsReader.Entry;
import java.io.IOException;
import java.util.Map;
import java.util.TreeMap;
import org.bytedeco.pytorch.Generator;
import org.bytedeco.pytorch.Tensor;

/** Plans the load of the progress, the scaler and the random state. */
final class Restoration {
  private Restoration() {}

  static Checkpoint.Progress planProgress(Plan plan, Map<String, String> expected)
      throws IOException {
    if (!plan.isCheckpoint || plan.under("model.").size() == plan.under("").size()) {
      throw new CheckpointException(
          plan.file,
          "holds only weights, so no run can resume from it. Load it as weights (--weights).");
    }
    Map<String, String> labels = Plan.stripped(plan.reader.metadata(), Checkpoint.LABEL);
    new TreeMap<>(expected)
        .forEach(
            (key, value) -> {
              if (!labels.getOrDefault(key, value).equals(value)) {
                plan.note("other settings", key + " is " + labels.get(key) + ", not " + value);
              }
            });
    return new Checkpoint.Progress(
        plan.count("progress.step"), plan.count("progress.position"), labels);
  }

  static void planScaler(Plan plan, GradScaler scaler) throws IOException {
    Map<String, Entry> entries = plan.under("scaler.");
    if (!scaler.isEnabled()) {
      return;
    }
    if (entries.isEmpty()) {
      plan.note("missing", "the scaler, which was disabled or left out when this was saved");
      return;
    }
    double scale = plan.number(entries, "scaler.", "scale");
    double growth = plan.number(entries, "scaler.", "growth_factor");
    double backoff = plan.number(entries, "scaler.", "backoff_factor");
    double interval = plan.number(entries, "scaler.", "growth_interval");
    double tracker = plan.number(entries, "scaler.", "_growth_tracker");
    boolean scaleFits = !Double.isFinite(scale) || Math.abs(scale) <= Float.MAX_VALUE;
    if (!scaleFits || (int) interval != interval || (int) tracker != tracker) {
      plan.note("out of range", "the scaler's scale, interval or tracker");
    }
    GradScaler.Skips skips =
        new GradScaler.Skips(plan.count("skips.total"), plan.count("skips.consecutive"));
    plan.add(
        () ->
            scaler.load(
                new GradScaler.State(scale, growth, backoff, (int) interval, (int) tracker)));
    plan.add(() -> scaler.loadSkips(skips));
  }

  static void planGenerators(Plan plan, Map<String, Generator> generators) throws IOException {
    for (Map.Entry<String, Generator> named : generators.entrySet()) {
      Entry entry = plan.under("").get(named.getKey());
      if (entry != null) {
        try {
          Tensor state = plan.reader.read(entry);
          named.getValue().clone().set_state(state); // a trial, on a copy
          plan.add(() -> named.getValue().set_state(state));
        } catch (RuntimeException invalid) {
          plan.note("misshapen", named.getKey());
        }
      }
    }
  }

  static void requireTheSameRanks(Plan plan, int rank, int size) {
    String fix = "Resume on the same ranks, or for other random numbers, use loadOnAnyRanks";
    Integer ranks = plan.run.ranks();
    Integer only = plan.run.onlyRank();
    if (ranks != null && ranks != size) {
      plan.note(
          "other settings", "the number of ranks was %s, not %s. %s".formatted(ranks, size, fix));
    } else if (only != null && only != rank) {
      plan.note(
          "missing",
          "the random state of rank %s, since rank %s saved it without the other ranks. %s"
              .formatted(rank, only, fix));
    }
  }
}
