package ampparity.training;

import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Tensor;

/**
 * Samples along the first dimension. Its tensors join the {@code PointerScope} that is open when it
 * is handed out; with none open, close it.
 *
 * @param inputs what the model is given
 * @param labels what it should answer
 */
public record Batch(Tensor inputs, Tensor labels) implements AutoCloseable {
  /** Makes it outlive the current scope. */
  Batch retained() {
    inputs.retainReference();
    labels.retainReference();
    return this;
  }

  /** Hands a retained batch to the current scope. Attached first, or releasing would free it. */
  Batch adopted() {
    PointerScope scope = PointerScope.getInnerScope();
    if (scope != null) {
      scope.attach(inputs).attach(labels);
      close();
    }
    return this;
  }

  @Override
  public void close() {
    inputs.close();
    labels.close();
  }
}
