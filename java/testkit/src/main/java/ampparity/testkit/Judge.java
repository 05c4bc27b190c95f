package ampparity.testkit;

import static org.junit.jupiter.api.Assertions.fail;
import static org.junit.jupiter.api.Assumptions.abort;

import ampparity.testkit.KnownFailures.Entry;
import ampparity.testkit.KnownFailures.Place;
import ampparity.testkit.Trial.Difference;
import java.util.HashSet;
import java.util.List;
import java.util.Map;
import java.util.Set;

/** Fails, skips or passes each case, as {@code amp-parity check} would. */
final class Judge {
  /** These show in most cases, and a version 1 file lists only the few that are about them. */
  private static final Map<String, String> MASKED_IN_VERSION_1 =
      Map.of("state", "saved-state-is-current", "gradients", "skipped-gradients-are-kept");

  private final Subject subject;
  private final Vectors vectors;
  private final KnownFailures known;
  private final Explainer explainer;
  private Set<String> listedSymptoms;

  Judge(Subject subject, Vectors vectors, KnownFailures known) {
    this.subject = subject;
    this.vectors = vectors;
    this.known = known;
    explainer = new Explainer(subject.name, vectors.torch());
  }

  void grade(Vectors.Case named) {
    Entry entry = known.entry(named.name());
    List<String> lacking = lacking(named);
    if (!lacking.isEmpty()) {
      String reason = "not offered: " + String.join(", ", lacking);
      if (entry != null && !entry.pins().isEmpty()) {
        fail(named.name() + " is pinned, but is now " + reason + ".");
      }
      abort(reason);
    }
    if (dependsOnLibtorch(named) && !minor(subject.libtorch).equals(minor(vectors.torch()))) {
      abort("it depends on libtorch, and the port runs on " + subject.libtorch);
    }
    Trial trial = new Trial(named, subject);
    List<Difference> differences = trial.differences(Map.of());
    if (entry == null && !differences.isEmpty()) {
      if (isListedElsewhere(trial, differences)) {
        abort("known, and not pinned: it fails for a difference that is listed");
      }
      fail(explainer.divergence(trial, differences));
    }
    if (entry != null) {
      requireStillFailing(named.name(), !differences.isEmpty());
      List<Difference> changes =
          entry.pins().isEmpty() ? List.of() : trial.differences(entry.pins());
      if (!changes.isEmpty()) {
        fail(explainer.change(trial, changes));
      }
      abortAsKnown(entry);
    }
  }

  void gradeMemory() {
    Leaks.Result result = Leaks.measure(subject, vectors.memory());
    Entry entry = known.entry(vectors.memory().name());
    if (result.leavesPointersToTheScope()) {
      System.err.println(subject.name + " is free of leaks only inside the caller's PointerScope.");
    }
    if (entry != null) {
      requireStillFailing(vectors.memory().name(), result.unit() != null);
      if (entry.pins().isEmpty()
          || result.asPinned().equals(entry.pins().get(new Place(1, "leak")))) {
        abortAsKnown(entry);
      }
    }
    if (result.unit() != null) {
      fail(explainer.leak(result, vectors.memory()));
    }
    if (result.rejects()) {
      abort("leaks not measured, since it rejects a call of an ordinary loop");
    }
  }

  private List<String> lacking(Vectors.Case named) {
    return named.needs().stream().filter(feature -> !subject.offers.contains(feature)).toList();
  }

  /** For what the file could not list: nothing is shrunk here, so the first symptom must do. */
  private boolean isListedElsewhere(Trial trial, List<Difference> differences) {
    String field = differences.get(0).place().path().split("\\.", 2)[0];
    Entry masking = known.entry(MASKED_IN_VERSION_1.get(field));
    boolean isNew =
        trial.named.edition() > known.edition() || (masking != null && masking.pins().isEmpty());
    if (isNew && listedSymptoms == null) {
      listedSymptoms = new HashSet<>();
      for (Vectors.Case listed : vectors.cases()) {
        if (known.entry(listed.name()) != null && lacking(listed).isEmpty()) {
          Trial its = new Trial(listed, subject);
          its.differences(Map.of()).forEach(found -> listedSymptoms.add(its.symptomOf(found)));
        }
      }
    }
    return isNew && listedSymptoms.contains(trial.symptomOf(differences.get(0)));
  }

  private static void requireStillFailing(String name, boolean fails) {
    if (!fails) {
      fail(name + " is listed as a known failure, but passes. Take it off the list.");
    }
  }

  private static void abortAsKnown(Entry entry) {
    abort((entry.pins().isEmpty() ? "known, and not pinned: " : "known: ") + entry.reason());
  }

  private static boolean dependsOnLibtorch(Vectors.Case named) {
    return named.needs().contains("operators")
        || List.of("cast-under-no-grad-is-cached", "nan-factors-are-rejected")
            .contains(named.name());
  }

  private static String minor(String version) {
    return version.replaceFirst("^(\\d+\\.\\d+).*", "$1");
  }
}
