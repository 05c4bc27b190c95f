package ampparity.amp;

import java.lang.ref.WeakReference;
import java.util.ArrayList;
import java.util.List;

/**
 * This is how far each optimizer has come since the last update, and whose last step was skipped.
 */
final class Iteration {
  enum Stage {
    READY,
    UNSCALED,
    STEPPED
  }

  static final class Progress {
    private final Object optimizer;
    Stage stage = Stage.READY;
    Found found = Found.NOTHING;

    private Progress(Object optimizer) {
      this.optimizer = optimizer;
    }
  }

  private final List<Progress> optimizers = new ArrayList<>();
  // Weak, since this outlasts the iteration, and must not keep a dropped model alive.
  private final List<WeakReference<Object>> skipped = new ArrayList<>();

  Progress progressOf(Target target) {
    for (Progress progress : optimizers) {
      if (target.is(progress.optimizer)) {
        return progress;
      }
    }
    Progress progress = new Progress(target.optimizer());
    optimizers.add(progress);
    return progress;
  }

  void noteStep(Target target, boolean wasSkipped) {
    if (!skipped.isEmpty()) {
      skipped.removeIf(entry -> entry.refersTo(null) || target.is(entry.get()));
    }
    if (wasSkipped) {
      skipped.add(new WeakReference<>(target.optimizer()));
    }
  }

  boolean wasSkipped(Target target) {
    return skipped.stream().anyMatch(entry -> target.is(entry.get()));
  }

  Found worstFound() {
    Found worst = Found.NOTHING;
    for (Progress progress : optimizers) {
      worst = progress.found.compareTo(worst) > 0 ? progress.found : worst;
    }
    return worst;
  }

  void clear() {
    optimizers.clear();
  }
}
