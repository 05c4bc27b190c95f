package ampparity.amp;

import java.util.ArrayList;
import java.util.List;
import java.util.Objects;
import org.bytedeco.pytorch.Optimizer;

/** How far each optimizer has come since the last update. */
final class Iteration {
  enum Stage {
    READY,
    UNSCALED,
    STEPPED
  }

  static final class Progress {
    private final Optimizer optimizer;
    Stage stage = Stage.READY;
    Found found = Found.NOTHING;

    private Progress(Optimizer optimizer) {
      this.optimizer = optimizer;
    }
  }

  private final List<Progress> optimizers = new ArrayList<>();

  static Optimizer requireOpen(Optimizer optimizer) {
    if (Objects.requireNonNull(optimizer, "optimizer").isNull()) {
      throw new IllegalStateException(
          "This optimizer is closed. Create it outside the PointerScope of a step.");
    }
    return optimizer;
  }

  /**
   * Proxies of one optimizer share an address. It is read anew each time, since a closed
   * optimizer's becomes 0 and the next one usually gets the old value.
   */
  Progress progressOf(Optimizer optimizer) {
    long address = requireOpen(optimizer).address();
    for (Progress progress : optimizers) {
      if (progress.optimizer.address() == address) {
        return progress;
      }
    }
    Progress progress = new Progress(optimizer);
    optimizers.add(progress);
    return progress;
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
