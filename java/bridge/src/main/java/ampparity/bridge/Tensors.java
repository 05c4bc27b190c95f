package ampparity.bridge;

import java.util.ArrayList;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import org.bytedeco.pytorch.Device;
import org.bytedeco.pytorch.Optimizer;
import org.bytedeco.pytorch.OptimizerParamGroup;
import org.bytedeco.pytorch.SGD;
import org.bytedeco.pytorch.SGDOptions;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.global.torch;
import org.bytedeco.pytorch.global.torch.ScalarType;

/** The parameters and optimizers that a port is tried on. Every call needs an open scope. */
final class Tensors implements AutoCloseable {
  static final String FIRST_PARAMETER = "p";
  static final String DEVICE = System.getenv().getOrDefault("AMP_PARITY_DEVICE", "cpu");

  private final Map<String, Tensor> parameters = new LinkedHashMap<>();
  private final Map<String, Optimizer> optimizers = new HashMap<>();
  private final Map<String, List<List<String>>> groups = new HashMap<>();

  Tensors() {
    keep(FIRST_PARAMETER, placed(torch.ones(1), ScalarType.Float), true);
    addToGroup("a", 0, List.of(FIRST_PARAMETER));
  }

  static Tensor of(double[] values, ScalarType dtype) {
    Tensor wide = torch.ones(values.length).to(ScalarType.Double);
    if (values.length > 0) {
      wide.data_ptr_double().put(values);
    }
    return placed(wide, dtype);
  }

  static Tensor placed(Tensor tensor, ScalarType dtype) {
    return tensor.to(new Device(DEVICE), dtype);
  }

  static double[] valuesOf(Tensor tensor) {
    Tensor stored = tensor.is_sparse() ? tensor._values() : tensor;
    double[] values = new double[(int) stored.numel()];
    if (values.length > 0) {
      stored.detach().to(ScalarType.Double).cpu().contiguous().data_ptr_double().get(values);
    }
    return values;
  }

  Tensor parameter(String name) {
    return parameters.get(name);
  }

  Optimizer optimizer(String name) {
    return optimizers.get(name);
  }

  void replaceParameter(String name) {
    try (Tensor old = parameters.get(name)) {
      keep(name, torch.ones_like(old), old.requires_grad());
    }
    optimizers.keySet().forEach(this::fillGroups);
  }

  void replaceOptimizer(String name) {
    optimizers.remove(name).close(); // first, so that the new one may well get its address
    fillGroups(name);
  }

  void zeroGrad() {
    parameters.values().forEach(parameter -> parameter.mutable_grad().reset());
  }

  /** A loss whose gradients are the given ones. No operator in it is subject to autocast. */
  Tensor lossWith(Map<String, double[]> gradients) {
    Tensor loss = null;
    for (Map.Entry<String, double[]> entry : gradients.entrySet()) {
      Tensor parameter = parameters.get(entry.getKey());
      boolean isDouble = parameter.scalar_type().intern() == ScalarType.Double;
      Tensor gradient = of(entry.getValue(), isDouble ? ScalarType.Double : ScalarType.Float);
      Tensor term = parameter.mul(gradient.view_as(parameter)).sum();
      loss = loss == null ? term : loss.add(term);
    }
    return loss;
  }

  Tensor modelLoss(double input, List<String> layers) {
    Tensor hidden = of(new double[] {input}, ScalarType.Float);
    for (String name : layers) {
      hidden = torch.matmul(hidden, parameters.get(name)).unsqueeze(0);
    }
    return torch.mse_loss(hidden, torch.full_like(hidden, new Scalar(0.5)));
  }

  void describe(Observation seen) {
    parameters.forEach(
        (name, parameter) -> {
          seen.parameters.put(name, valuesOf(parameter));
          Tensor gradient = parameter.grad();
          if (gradient.defined()) {
            seen.gradients.put(name, valuesOf(gradient));
          }
        });
  }

  @Override
  public void close() {
    optimizers.values().forEach(Optimizer::close);
    parameters.values().forEach(Tensor::close);
  }

  void keep(String name, Tensor parameter, boolean requiresGrad) {
    parameter.set_requires_grad(requiresGrad);
    parameters.put(name, parameter.retainReference());
  }

  void addToGroup(String optimizer, int group, List<String> names) {
    List<List<String>> held = groups.computeIfAbsent(optimizer, unused -> new ArrayList<>());
    if (group < held.size()) {
      held.get(group).addAll(names);
    } else {
      held.add(new ArrayList<>(names));
    }
    fillGroups(optimizer);
  }

  /** Makes the optimizer hold what {@link #groups} says, changing it in place if it exists. */
  private void fillGroups(String name) {
    Optimizer optimizer =
        optimizers.computeIfAbsent(
            name, unused -> new SGD(new TensorVector(), new SGDOptions(1)).retainReference());
    List<List<String>> held = groups.get(name);
    for (int i = 0; i < held.size(); i++) {
      if (i == optimizer.param_groups().size()) {
        optimizer.add_param_group(new OptimizerParamGroup(new TensorVector()));
      }
      Tensor[] members = held.get(i).stream().map(parameters::get).toArray(Tensor[]::new);
      optimizer.param_groups().get(i).params().put(members);
    }
  }
}
