package ampparity.training;

import java.util.Collection;
import java.util.HashMap;
import java.util.Map;
import java.util.function.Consumer;
import java.util.function.UnaryOperator;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.global.torch;

/**
 * This is a part of a parameter, with the same part of its gradient and its state. It stays in the
 * processor's cache, so that an optimizer's many passes fetch each value from memory once.
 *
 * <p>A kernel gives each thread an equal share of a tensor. It takes the share in vectors, and what
 * is left at its end one by one, which may round otherwise. So a block has a row from each share,
 * and starts at a whole number of vectors: every value meets the same code as in the whole tensor.
 */
record Block(Tensor parameter, Tensor gradient, Map<String, Tensor> state) {
  /** It must not be below 32,768, the least that a kernel gives to a thread. */
  static final long WIDTH = 1 << 16;

  /**
   * Applies elementwise operators to a parameter, its gradient and the named state: block by block,
   * or else whole. Each call has a scope of its own, so that temporaries do not pile up.
   */
  static void forEach(Slot slot, Collection<String> names, Consumer<Block> update) {
    try (PointerScope scope = new PointerScope()) {
      Block whole = new Block(slot.parameter, slot.parameter.grad(), new HashMap<>());
      names.forEach(name -> whole.state().put(name, slot.get(name)));
      long size = slot.parameter.numel();
      int threads = torch.get_num_threads();
      long share = size / threads;
      if (share < 2 * WIDTH || size % threads != 0 || !whole.isPlain()) {
        update.accept(whole);
        return;
      }
      Block shares = whole.map(tensor -> tensor.view(threads, share));
      for (long count = share / WIDTH, i = 0; i < count; i++) {
        long start = i * WIDTH;
        long width = i < count - 1 ? WIDTH : share - start;
        try (PointerScope each = new PointerScope()) {
          update.accept(shares.map(rows -> rows.narrow(1, start, width)));
        }
      }
    }
  }

  /** Returns the same part of a piece of the state. */
  Tensor get(String name) {
    return state.get(name);
  }

  private boolean isPlain() {
    return parameter.is_cpu()
        && parameter.is_contiguous()
        && gradient.is_contiguous()
        && state.values().stream().allMatch(Tensor::is_contiguous);
  }

  private Block map(UnaryOperator<Tensor> view) {
    Map<String, Tensor> views = new HashMap<>(state);
    views.replaceAll((name, tensor) -> view.apply(tensor));
    return new Block(view.apply(parameter), view.apply(gradient), views);
  }
}
