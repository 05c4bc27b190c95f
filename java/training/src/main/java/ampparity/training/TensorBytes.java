package ampparity.training;

import java.nio.ByteBuffer;
import java.util.ArrayList;
import java.util.List;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch.Layout;

/** This is a tensor's own memory as buffers, in pieces since one buffer holds less than 2 GB. */
final class TensorBytes {
  private static final long PIECE = 1 << 24;

  private TensorBytes() {}

  /**
   * Tells whether its memory holds just its values, in row-major order, where Java can reach them.
   */
  static boolean isPlain(Tensor tensor) {
    return tensor.is_cpu()
        && tensor.layout().value == Layout.Strided.value
        && tensor.is_contiguous()
        && !tensor.is_conj()
        && !tensor.is_neg();
  }

  /** Returns the same values in a plain tensor. It and the temporaries join the current scope. */
  static Tensor plain(Tensor tensor) {
    Tensor values = tensor.detach();
    return isPlain(values)
        ? values
        : values.to_dense().cpu().resolve_conj().resolve_neg().contiguous();
  }

  /** The tensor is plain, and outlives the buffers. */
  static List<ByteBuffer> of(Tensor tensor) {
    List<ByteBuffer> pieces = new ArrayList<>();
    long size = tensor.nbytes();
    for (long start = 0; start < size; start += PIECE) {
      long end = Math.min(size, start + PIECE);
      // A pointer of its own for each piece, since a buffer starts at the pointer's address.
      pieces.add(new Window(tensor.data_ptr().address() + start, end - start).asByteBuffer());
    }
    return pieces;
  }

  private static final class Window extends BytePointer {
    Window(long start, long length) {
      address = start;
      limit = length;
      capacity = length;
    }
  }
}
