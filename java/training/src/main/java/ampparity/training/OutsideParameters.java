package ampparity.training;

import ampparity.amp.JavaOptimizer;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.Set;
import org.bytedeco.pytorch.Module;
import org.bytedeco.pytorch.Optimizer;
import org.bytedeco.pytorch.OptimizerParamGroupVector;
import org.bytedeco.pytorch.Tensor;

/**
 * These are the parameters that an optimizer has and the model has not, such as a loss's
 * temperature. It keeps handles of its own, since the optimizer may be closed before the recorder.
 */
final class OutsideParameters implements AutoCloseable {
  private final Map<String, Tensor> named = new LinkedHashMap<>();

  /** Adds those that it does not know yet. A scope is open. */
  void findIn(List<?> optimizers, Module model) {
    Set<Long> seen = new HashSet<>();
    NamedTensors.distinct(model.named_parameters(), seen);
    named.values().forEach(parameter -> seen.add(NamedTensors.identity(parameter)));
    for (Object optimizer : optimizers) {
      for (Tensor parameter : parametersOf(optimizer)) {
        if (seen.add(NamedTensors.identity(parameter))) {
          String name = "outside the model #" + (named.size() + 1);
          named.put(name, new Tensor(parameter).retainReference());
        }
      }
    }
  }

  Map<String, Tensor> named() {
    return named;
  }

  @Override
  public void close() {
    named.values().forEach(Tensor::close);
    named.clear();
  }

  private static List<Tensor> parametersOf(Object optimizer) {
    if (optimizer instanceof JavaOptimizer own) {
      return List.of(own.parameters().get());
    }
    List<Tensor> parameters = new ArrayList<>();
    OptimizerParamGroupVector groups = ((Optimizer) optimizer).param_groups();
    for (long i = 0; i < groups.size(); i++) {
      parameters.addAll(List.of(groups.get(i).params().get()));
    }
    return parameters;
  }
}
