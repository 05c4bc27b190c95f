package ampparity.amp;

/** This is how the scale moves: plain numbers, as in python_ref/state/schedules.py. */
final class Schedule {
  /** This is what torch does not have. At these values they change nothing. */
  record Limits(float minScale, float maxScale, int hysteresis, long maxConsecutiveSkips) {}

  private final Limits limits;
  private final boolean guarded;
  private double scale; // a double until the start, a float32 from then on
  private boolean started;
  double growthFactor;
  double backoffFactor;
  int growthInterval;
  int growthTracker;
  long totalSkips;
  long consecutiveSkips;

  Schedule(GradScaler.State state, Limits limits, boolean guarded) {
    this.limits = limits;
    this.guarded = guarded;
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

  /** Tells whether the guard refuses finite gradients. Only a scale below 1 can enlarge them. */
  boolean isUnsafe(Target target) {
    return guarded
        && (!Guard.isUsable(scale)
            || (Math.abs(scale) < 1 && Guard.overflowsTimes(target, (float) (1 / scale))));
  }

  /** Ends the iteration by the rules. It is complete even if this throws. */
  void update(Found found) {
    double before = scale;
    count(found);
    move(found);
    Guard.Alarm alarm = guard(found, before);
    if (consecutiveSkips >= limits.maxConsecutiveSkips()) {
      throw new TooManySkipsException(plight());
    }
    raise(alarm);
  }

  /**
   * Ends the iteration with a scale that {@link #setScale} has just put in the place of another.
   */
  void updateFrom(double before, Found found) {
    count(found);
    raise(guard(found, before));
  }

  private void count(Found found) {
    if (found.isSkip()) {
      totalSkips++;
      consecutiveSkips++;
    } else if (found == Found.FINITE) {
      consecutiveSkips = 0;
    }
  }

  private void move(Found found) {
    if (found.isSkip()) {
      growthTracker = 0;
      if (consecutiveSkips >= limits.hysteresis()) {
        scale = bounded((float) (scale * backoffFactor));
      }
    } else if (++growthTracker == growthInterval) {
      double grown = bounded((float) (scale * growthFactor));
      scale = Double.isFinite(grown) ? grown : scale;
      growthTracker = 0;
    }
  }

  /** Undoes a move to an unusable scale, so that catching the alarm cannot ruin a run. */
  private Guard.Alarm guard(Found found, double before) {
    if (!guarded) {
      return null;
    }
    boolean isUsable = Guard.isUsable(scale);
    scale = isUsable ? scale : before;
    if (found == Found.UNSAFE) {
      return Guard.Alarm.UNSAFE_STEP;
    }
    if (!isUsable) {
      return Guard.Alarm.UNUSABLE_SCALE;
    }
    boolean isStuck = found.isSkip() && Math.abs(scale) >= Math.abs(before);
    return isStuck && consecutiveSkips >= Guard.patienceOf(limits) ? Guard.Alarm.STUCK : null;
  }

  private void raise(Guard.Alarm alarm) {
    if (alarm != null) {
      throw new TooManySkipsException(
          alarm.cause + ". " + plight() + " To go on as torch would, build with guarded(false).");
    }
  }

  private String plight() {
    return consecutiveSkips
        + " steps in a row were skipped, "
        + totalSkips
        + " in all, and the scale is "
        + scale
        + ". Look for inf or NaN in the loss and the data.";
  }

  /** A bound stops a move. It never starts one, on a scale that was put beyond it by hand. */
  private double bounded(float moved) {
    if (moved < limits.minScale() && moved < scale) {
      return Math.min(scale, limits.minScale());
    }
    if (moved > limits.maxScale() && moved > scale) {
      return Math.max(scale, limits.maxScale());
    }
    return moved;
  }
}
