package ampparity.bridge;

import ampparity.amp.JavaOptimizer;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.bytedeco.javacpp.PointerScope;
import org.bytedeco.pytorch.LossClosure;
import org.bytedeco.pytorch.OptimizerParamGroup;
import org.bytedeco.pytorch.SGD;
import org.bytedeco.pytorch.SGDOptions;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.ScalarType;

/**
 * This is libtorch's SGD, which tells of each step that is taken through Java. Its momentum is kept
 * here, since the state of libtorch's own cannot be read.
 */
final class WatchedSgd extends SGD {
  record Momentum(Tensor buffer, int steps) {}

  final List<List<String>> groups = new ArrayList<>();
  final Map<String, Momentum> momenta = new HashMap<>();

  /** This is the same optimizer as a fused one, or null. */
  final JavaOptimizer fused;

  private final String name;
  private final Tensors tensors;
  private final boolean hasMomentum;
  private final TensorVector all = new TensorVector().retainReference();

  WatchedSgd(String name, Tensors tensors, boolean hasMomentum, boolean isFused, int rate) {
    super(new TensorVector(), new SGDOptions(rate));
    retainReference();
    this.name = name;
    this.tensors = tensors;
    this.hasMomentum = hasMomentum;
    fused = isFused ? new Fused() : null;
  }

  /** Makes it hold what {@link #groups} says, changing it in place. */
  void fillGroups() {
    for (int i = 0; i < groups.size(); i++) {
      if (i == param_groups().size()) {
        add_param_group(new OptimizerParamGroup(new TensorVector()));
      }
      param_groups().get(i).params().put(tensorsOf(groups.get(i)));
    }
    all.put(tensorsOf(held()));
  }

  @Override
  public Tensor step(LossClosure closure) {
    return step();
  }

  @Override
  public Tensor step() {
    tensors.noteStep(name, held());
    return descend();
  }

  void forget(String parameter) {
    Momentum old = momenta.remove(parameter);
    if (old != null) {
      old.buffer().close();
    }
  }

  @Override
  public void close() {
    List.copyOf(momenta.keySet()).forEach(this::forget);
    all.close();
    super.close();
  }

  private List<String> held() {
    return groups.stream().flatMap(List::stream).toList();
  }

  private Tensor[] tensorsOf(List<String> names) {
    return names.stream().map(tensors::parameter).toArray(Tensor[]::new);
  }

  /** Like libtorch's step, it leaves one empty tensor to the caller's scope. */
  private Tensor descend() {
    if (!hasMomentum) {
      return super.step();
    }
    try (PointerScope scope = new PointerScope()) {
      held().forEach(parameter -> descend(parameter, null));
    }
    return new Tensor();
  }

  private void descend(String key, Float scale) {
    Tensor change = tensors.parameter(key).grad();
    if (!change.defined()) {
      return;
    }
    if (scale != null) {
      ScalarType wide = torch.promote_types(change.scalar_type(), ScalarType.Float);
      change.copy_(
          change.to(wide).div(Tensors.of(new double[] {scale}, ScalarType.Float).squeeze()));
    }
    if (hasMomentum) {
      Momentum old = momenta.get(key);
      change =
          old == null
              ? change.clone().retainReference()
              : old.buffer().mul_(new Scalar(0.5)).add_(change);
      momenta.put(key, new Momentum(change, old == null ? 1 : old.steps() + 1));
    }
    double rate = param_groups().get(0).options().get_lr();
    tensors.parameter(key).data().add_(change, new Scalar(-rate));
  }

  private final class Fused implements JavaOptimizer {
    @Override
    public TensorVector parameters() {
      return all;
    }

    @Override
    public boolean isFused() {
      return true;
    }

    @Override
    public void step() {
      stepScaled(null, false);
    }

    @Override
    public void stepScaled(Float scale, boolean overflow) {
      tensors.noteStep(name, held());
      try (PointerScope scope = new PointerScope()) {
        (overflow ? List.<String>of() : held()).forEach(parameter -> descend(parameter, scale));
      }
    }
  }
}
