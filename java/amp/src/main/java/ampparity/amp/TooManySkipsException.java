package ampparity.amp;

/**
 * Thrown by an update, once it is complete, when {@link GradScaler.Builder#maxConsecutiveSkips} is
 * reached. The scaler stays usable.
 */
public final class TooManySkipsException extends IllegalStateException {
  private static final long serialVersionUID = 1;

  TooManySkipsException(long skips, double scale) {
    super(
        skips
            + " steps in a row were skipped, and the scale is "
            + scale
            + ". Look for inf or NaN in the loss and the data.");
  }
}
