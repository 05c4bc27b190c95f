package ampparity.amp;

/**
 * The run cannot go on: the {@linkplain GradScaler.Builder#guarded guard} has stopped it, or {@link
 * GradScaler.Builder#maxConsecutiveSkips} is reached. An update throws it once it is complete. The
 * weights are whole, and the scaler stays usable.
 */
public final class TooManySkipsException extends IllegalStateException {
  private static final long serialVersionUID = 1;

  TooManySkipsException(String message) {
    super(message);
  }
}
