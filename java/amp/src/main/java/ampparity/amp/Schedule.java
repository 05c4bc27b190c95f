package ampparity.amp;

/** How the scale moves: plain numbers, as in python_ref/state/schedules.py. */
final class Schedule {
  /** What torch does not have. At these values they change nothing. */
  record Guards(float minScale, float maxScale, int hysteresis, long maxConsecutiveSkips) {}

  private final Guards guards;
  private double scale; // a double until the start, a float32 from then on
  private boolean started;
  double growthFactor;
  double backoffFactor;
  int growthInterval;
  int growthTracker;
  long totalSkips;
  long consecutiveSkips;

  Schedule(GradScaler.State state, Guards guards) {
    this.guards = guards;
    load(state);
  }

  double scale() {
    return scale;
  }

  void setScale(double value) {
    if (Double.isFinite(value) && Math.abs(value) > Float.MAX_VALUE) {
      throw new IllegalArgumentException(
          "A scale of " + value + " does not fit a float32. Use a smaller one.");
    }
    scale = started ? (float) value : value;
  }

  void start() {
    started = true;
    setScale(scale);
  }

  void requireStarted(String call) {
    if (!started) {
      throw new IllegalStateException(
          call + "() came before any scaled loss. Call scale(loss) first.");
    }
  }

  void load(GradScaler.State state) {
    setScale(state.scale());
    growthFactor = state.growthFactor();
    backoffFactor = state.backoffFactor();
    growthInterval = state.growthInterval();
    growthTracker = state.growthTracker();
  }

  void count(Found found) {
    if (found == Found.OVERFLOW) {
      totalSkips++;
      consecutiveSkips++;
    } else if (found == Found.FINITE) {
      consecutiveSkips = 0;
    }
  }

  void move(Found found) {
    if (found == Found.OVERFLOW) {
      growthTracker = 0;
      if (consecutiveSkips >= guards.hysteresis()) {
        scale = bounded((float) (scale * backoffFactor));
      }
    } else if (++growthTracker == growthInterval) {
      double grown = bounded((float) (scale * growthFactor));
      scale = Double.isFinite(grown) ? grown : scale;
      growthTracker = 0;
    }
  }

  void requireNoCollapse() {
    if (consecutiveSkips >= guards.maxConsecutiveSkips()) {
      throw new TooManySkipsException(consecutiveSkips, scale);
    }
  }

  /** A bound stops a move. It never starts one, on a scale that was put beyond it by hand. */
  private double bounded(float moved) {
    if (moved < guards.minScale() && moved < scale) {
      return Math.min(scale, guards.minScale());
    }
    if (moved > guards.maxScale() && moved > scale) {
      return Math.max(scale, guards.maxScale());
    }
    return moved;
  }
}
