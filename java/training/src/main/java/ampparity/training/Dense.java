package ampparity.training;

import org.bytedeco.pytorch.LinearImpl;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorOptional;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch;

/**
 * This is Python's {@code nn.Linear}. {@code LinearImpl} rounds differently on inputs of 3
 * dimensions.
 */
public final class Dense extends LinearImpl {
  /** It has a bias. */
  public Dense(long inputs, long outputs) {
    super(inputs, outputs);
  }

  @Override
  public TensorVector parameters() {
    return parameters(true);
  }

  @Override
  public TensorVector parameters(boolean recurse) {
    return OwnedTensors.replacing(super.parameters(recurse));
  }

  @Override
  public TensorVector buffers() {
    return buffers(true);
  }

  @Override
  public TensorVector buffers(boolean recurse) {
    return OwnedTensors.replacing(super.buffers(recurse));
  }

  @Override
  public Tensor forward(Tensor input) {
    try (TensorOptional bias = new TensorOptional(bias())) {
      return torch.linear(input, weight(), bias);
    }
  }
}
