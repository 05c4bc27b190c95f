package ampparity.training;

import java.io.IOException;
import java.nio.file.Path;

/**
 * A file cannot be saved or loaded. The message names it and the cause, and nothing has changed.
 */
public final class CheckpointException extends IOException {
  private static final long serialVersionUID = 1;

  CheckpointException(Path file, String cause) {
    super(file + " " + cause);
  }
}
