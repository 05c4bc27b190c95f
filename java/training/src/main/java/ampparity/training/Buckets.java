package ampparity.training;

import java.util.ArrayList;
import java.util.List;
import java.util.function.Predicate;
import org.bytedeco.javacpp.IntPointer;
import org.bytedeco.pytorch.Backend;
import org.bytedeco.pytorch.BoolVector;
import org.bytedeco.pytorch.LayoutOptional;
import org.bytedeco.pytorch.LoggerOptional;
import org.bytedeco.pytorch.LongOptional;
import org.bytedeco.pytorch.LongVector;
import org.bytedeco.pytorch.Scalar;
import org.bytedeco.pytorch.SizeTVector;
import org.bytedeco.pytorch.SizeTVectorVector;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;
import org.bytedeco.pytorch.Work;
import org.bytedeco.pytorch.global.torch;

/**
 * This is one averaging of gradients, in the exchanges of DDP with {@code
 * find_unused_parameters=True}. Where a value lies in its bucket decides the order in which three
 * or more ranks add it up, so the bits depend on the layout. A scope is open, and gradients are
 * switched off.
 */
final class Buckets {
  private final Backend group;
  private final List<Tensor> parameters;
  private final Tensor[] averages;
  private final List<Work> exchanges = new ArrayList<>();

  private Buckets(Backend group, List<Tensor> parameters) {
    this.group = group;
    this.parameters = parameters;
    averages = new Tensor[parameters.size()];
  }

  /** The parameters are trainable, and there is at least one. */
  static void average(Backend group, List<Tensor> parameters, Predicate<Tensor> isSparse) {
    new Buckets(group, parameters).average(isSparse);
  }

  private void average(Predicate<Tensor> isSparse) {
    BoolVector sparse = new BoolVector();
    parameters.forEach(parameter -> sparse.push_back(isSparse.test(parameter)));
    SizeTVectorVector buckets =
        torch
            .compute_bucket_assignment_by_size(
                new TensorVector(parameters.toArray(Tensor[]::new)),
                new SizeTVector(torch.kDefaultFirstBucketBytes(), torch.kDefaultBucketBytesCap()),
                sparse,
                new LongVector(),
                new LoggerOptional())
            .get0();
    for (long i = buckets.size() - 1; i >= 0; i--) {
      long[] members = buckets.get(i).get();
      startSum(sparse.get(members[0]) ? sparseShare((int) members[0]) : denseShare(members));
    }
    Tensor uses = ownUses();
    startSum(uses);
    exchanges.forEach(Work::_wait);
    IntPointer users = uses.cpu().data_ptr_int();
    for (int i = 0; i < averages.length; i++) {
      Tensor gradient = parameters.get(i).mutable_grad();
      if (gradient.defined()) {
        gradient.copy_(averages[i]);
      } else if (users.get(i) > 0) {
        gradient.put(averages[i].clone());
      }
    }
  }

  private void startSum(Tensor share) {
    exchanges.add(group.allreduce(new TensorVector(share)));
  }

  /** DDP multiplies a dense gradient by the reciprocal, which rounds otherwise than dividing. */
  private Tensor denseShare(long[] members) {
    long length = 0;
    for (long member : members) {
      length += parameters.get((int) member).numel();
    }
    Tensor bucket = parameters.get((int) members[0]).new_zeros(length);
    Tensor reciprocal = torch.wrapped_scalar_tensor(new Scalar(1.0 / group.getSize()));
    long offset = 0;
    for (long member : members) {
      Tensor parameter = parameters.get((int) member);
      Tensor place = placeOf(parameter, bucket, offset);
      if (parameter.grad().defined()) {
        torch.mul_out(place, parameter.grad(), reciprocal);
      }
      averages[(int) member] = place;
      offset += parameter.numel();
    }
    return bucket;
  }

  private Tensor sparseShare(int member) {
    Tensor parameter = parameters.get(member);
    Tensor gradient = parameter.grad();
    averages[member] =
        gradient.defined() ? gradient.div(new Scalar(group.getSize())) : noRowsOf(parameter);
    return averages[member];
  }

  /** Holds 1 for each parameter that has a gradient here. */
  private Tensor ownUses() {
    int[] uses = parameters.stream().mapToInt(p -> p.grad().defined() ? 1 : 0).toArray();
    return Tensor.create(uses).to(parameters.get(0).device(), torch.ScalarType.Int);
  }

  private static Tensor placeOf(Tensor parameter, Tensor bucket, long offset) {
    return parameter.is_non_overlapping_and_dense()
        ? bucket.as_strided(parameter.sizes(), parameter.strides(), new LongOptional(offset))
        : bucket.narrow(0, offset, parameter.numel()).view(parameter.sizes());
  }

  private static Tensor noRowsOf(Tensor parameter) {
    LayoutOptional layout = new LayoutOptional(torch.Layout.Sparse);
    return torch
        .zeros(parameter.sizes(), parameter.options().layout(layout))
        .sparse_resize_and_clear_(parameter.sizes(), 1, parameter.dim() - 1);
  }
}
