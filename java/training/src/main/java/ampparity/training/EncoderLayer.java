package ampparity.training;

import java.util.function.LongFunction;
import org.bytedeco.pytorch.DoubleOptional;
import org.bytedeco.pytorch.LayerNormImpl;
import org.bytedeco.pytorch.LongVector;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorOptional;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch;

/**
 * This is Python's {@code nn.TransformerEncoderLayer} at its defaults (sequence first, ReLU, norm
 * last, no mask), with its parameter names, initial values and order of operations. libtorch's C++
 * layer rounds differently.
 */
public final class EncoderLayer extends Module {
  private final long heads;
  private final double dropout;
  private final Tensor packedWeight;
  private final Tensor packedBias;
  private final Dense merge;
  private final Dense widen;
  private final Dense narrow;
  private final LayerNormImpl firstNorm;
  private final LayerNormImpl secondNorm;

  /** Like any module, it dies with the {@code PointerScope} that it is made in. */
  public EncoderLayer(long width, long heads, long feedForward, double dropout) {
    if (heads < 1 || width % heads != 0) {
      throw new IllegalArgumentException(
          "The width " + width + " must divide into " + heads + " heads.");
    }
    this.heads = heads;
    this.dropout = dropout;
    Module attention = register_module("self_attn", new Module());
    packedWeight = torch.empty(3 * width, width);
    packedBias = torch.zeros(3 * width);
    attention.register_parameter("in_proj_weight", packedWeight);
    attention.register_parameter("in_proj_bias", packedBias);
    merge = attention.register_module("out_proj", new Dense(width, width));
    torch.xavier_uniform_(packedWeight);
    merge.bias().detach().zero_();
    widen = register_module("linear1", new Dense(width, feedForward));
    narrow = register_module("linear2", new Dense(feedForward, width));
    firstNorm = register_module("norm1", new LayerNormImpl(new LongVector(new long[] {width})));
    secondNorm = register_module("norm2", new LayerNormImpl(new LongVector(new long[] {width})));
  }

  /** Takes and returns [sequence, batch, width]. The temporaries join the caller's scope. */
  public Tensor forward(Tensor input) {
    if (input.dim() != 3) {
      throw new IllegalArgumentException("The input must be [sequence, batch, width].");
    }
    Tensor attended = firstNorm.forward(input.add(dropped(attend(input))));
    Tensor hidden = dropped(widen.forward(attended).relu());
    return secondNorm.forward(attended.add(dropped(narrow.forward(hidden))));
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

  private Tensor attend(Tensor input) {
    long length = input.size(0);
    long batch = input.size(1);
    long width = input.size(2);
    Tensor packed = torch.linear(input, packedWeight, new TensorOptional(packedBias));
    Tensor parts = packed.view(length, batch, 3, width).permute(2, 0, 1, 3).contiguous();
    LongFunction<Tensor> byHead =
        part -> parts.select(0, part).view(length, batch, heads, width / heads).permute(1, 2, 0, 3);
    Tensor mixed =
        torch.scaled_dot_product_attention(
            byHead.apply(0),
            byHead.apply(1),
            byHead.apply(2),
            new TensorOptional(),
            is_training() ? dropout : 0,
            false,
            new DoubleOptional(),
            false);
    Tensor rows = mixed.permute(2, 0, 1, 3).contiguous().view(length * batch, width);
    return merge.forward(rows).view(length, batch, width);
  }

  private Tensor dropped(Tensor tensor) {
    return torch.dropout(tensor, dropout, is_training());
  }
}
