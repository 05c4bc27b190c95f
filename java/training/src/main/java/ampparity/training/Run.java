package ampparity.training;

import com.google.gson.FieldNamingPolicy;
import com.google.gson.Gson;
import com.google.gson.GsonBuilder;
import com.google.gson.JsonObject;
import com.google.gson.Strictness;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.Objects;
import java.util.Set;

/**
 * This is what a checkpoint says of its run, as JSON that both languages read. Python's _run.py has
 * the same. Whatever is null is not known, as in a file that was converted or is of version 1.
 *
 * @param optimizers the class, the parameters and the options of each
 * @param schedulers Python's, in its own words
 * @param ranks how many there were
 * @param onlyRank set if the file has the random state of this rank alone
 * @param pythonIsOutdated whether Java has trained on, and has only kept Python's extras
 */
record Run(
    List<Optimizer> optimizers,
    List<String> schedulers,
    Integer ranks,
    Integer onlyRank,
    boolean pythonIsOutdated) {
  private static final String VERSION = "2";
  private static final Gson GSON =
      new GsonBuilder()
          .setFieldNamingPolicy(FieldNamingPolicy.LOWER_CASE_WITH_UNDERSCORES)
          .setStrictness(Strictness.STRICT)
          .serializeNulls()
          .create();

  /** A parameter that is not the model's has null for its name. */
  record Group(List<String> parameters, JsonObject options) {
    static final Group UNKNOWN = new Group(null, null);

    Group {
      options = Objects.requireNonNullElseGet(options, JsonObject::new);
    }
  }

  record Optimizer(String kind, List<Group> groups) {
    static final Optimizer UNKNOWN = new Optimizer(null, null);

    Optimizer {
      groups = groups == null ? List.of() : List.copyOf(groups);
    }

    Group group(int index) {
      return index < groups.size() ? groups.get(index) : Group.UNKNOWN;
    }
  }

  Run {
    optimizers = optimizers == null ? List.of() : List.copyOf(optimizers);
    schedulers = schedulers == null ? null : List.copyOf(schedulers);
  }

  /** Reads it from a checkpoint with this metadata, whose tensors have these keys. */
  static Run of(Path file, Map<String, String> metadata, Set<String> keys)
      throws CheckpointException {
    String version = metadata.get("version");
    if ("1".equals(version)) {
      long others =
          keys.stream()
              .filter(key -> key.startsWith("rank."))
              .map(key -> key.split("\\.", -1)[1])
              .distinct()
              .count();
      return new Run(null, null, others == 0 ? null : (int) others + 1, null, false);
    }
    if (!VERSION.equals(version)) {
      throw new CheckpointException(file, "has version " + version + ". Upgrade this library.");
    }
    try {
      return Objects.requireNonNull(GSON.fromJson(metadata.get("run"), Run.class));
    } catch (RuntimeException malformed) {
      throw new CheckpointException(file, "describes its run wrongly. Use an earlier checkpoint.");
    }
  }

  Optimizer optimizer(int index) {
    return index < optimizers.size() ? optimizers.get(index) : Optimizer.UNKNOWN;
  }

  Map<String, String> asMetadata() {
    return Map.of("version", VERSION, "run", GSON.toJson(this));
  }
}
